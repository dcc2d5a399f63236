"""How long the quick commands take, and whether memory grows with the number of scenes.

python benchmarks/scaling.py
"""

import json
import tempfile
from pathlib import Path

import numpy as np
from measuring import measure

from cryobench.datasets.synthetic import write_raster

PAPER = Path(__file__).parents[1] / "params.yaml"
SIDE = 512
BANDS = [f"B{number}" for number in range(1, 11)]
# Frozen, so that its features are kept.
BACKBONE = "timm:test_resnet.r160_in1k"


def memory(scenes: int) -> dict[str, dict[str, float]]:
    """For this many synthetic 10-band scenes in each split. The models are small, so that the
    data's share of the memory is large."""
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for split in ("train", "val", "test"):
            for number in range(scenes):
                image = rng.integers(1, 10_000, (len(BANDS), SIDE, SIDE), np.uint16)
                labels = (np.arange(SIDE) > rng.integers(SIDE, size=(1, 1, 1))).repeat(SIDE, 1)
                write_raster(folder / split / f"images/{split}{number}.tif", image)
                write_raster(folder / split / f"masks/{split}{number}.tif", labels.astype(np.uint8))
        declaration = {"images": "{split}/images/*.tif", "masks": "{split}/masks/*.tif"}
        settings = {
            "grid": {"datasets": ["synthetic"], "encoders": ["unet", BACKBONE]},
            "encoders": {BACKBONE: {"weights": "random"}},
            "train": {"epochs": 1, "crop": 256},
            "model": {"unet_width": 2, "decoder_channels": 8},
            "datasets": {"synthetic": declaration | {"bands": BANDS, "classes": {"a": 0, "b": 1}}},
        }
        (params := folder / "params.yaml").write_text(json.dumps(settings))
        found = {
            stage: measure(stage, params) for stage in ("ingest", "patch", "train", "evaluate")
        }
        return {stage: found[stage] for stage in ("train", "evaluate")}


def main() -> None:
    quick = {"--help": ["--help"], "plan": ["plan", str(PAPER)]}
    seconds = {
        name: float(np.median([measure(*arguments)["seconds"] for _ in range(5)]))
        for name, arguments in quick.items()
    }
    print(
        json.dumps({"seconds": seconds} | {f"{n} scenes": memory(n) for n in (24, 240)}, indent=2)
    )


if __name__ == "__main__":
    main()
