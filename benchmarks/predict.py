"""Time and peak memory of predict as the scene grows. The scenes are synthetic, and the model is a
narrow U-Net, so that the run takes minutes on a CPU.

python benchmarks/predict.py
"""

import json
import tempfile
from pathlib import Path

from ingest import BANDS, tiles, write_pair
from measuring import measure

import cryobench

SIDES = (2_000, 6_325, 20_000)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder, found = Path(scratch), {}
        for part in ("images", "masks"):
            (folder / part).mkdir()
        tiles(10)(folder)
        declaration = {"images": "images/*.tif", "masks": "masks/*.tif", "bands": BANDS}
        settings = {
            "grid": {"datasets": ["synthetic"], "encoders": ["unet"]},
            "train": {"epochs": 40, "batch_size": 4, "lr": 0.03},
            "model": {"unet_width": 4},
            "datasets": {"synthetic": declaration | {"classes": {"ice": 0, "lake": 1}}},
        }
        (params := folder / "params.yaml").write_text(json.dumps(settings))
        cryobench.run(params)
        model = cryobench.export(params, "synthetic", folder / "model")
        options = "-o", str(folder / "maps"), "--bands", ",".join(BANDS), "--areas", "--quicklook"
        for side in SIDES:
            write_pair(folder, "scene", side, 0, 0)
            found[f"{side:,} px"] = measure("predict", model, folder / "images/scene.tif", *options)
        print(json.dumps(found, indent=2))


if __name__ == "__main__":
    main()
