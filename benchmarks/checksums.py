"""The share of a training's time that goes on checking its patches and checkpoints.

python benchmarks/checksums.py

The data is synthetic, and the model is a narrow U-Net: the quicker the model, the larger the share.
"""

import json
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cryobench import stages
from cryobench.config.loading import settings_from_dict
from cryobench.datasets import patches
from cryobench.datasets import patches as packs
from cryobench.datasets.synthetic import write_lakes
from cryobench.experiment.study import Study
from cryobench.training import checkpoint

SETTINGS = {
    "grid": {"datasets": ["lakes"], "encoders": ["unet"]},
    "train": {"epochs": 5, "crop": 128},
    "model": {"unet_width": 8},
    "datasets": {
        "lakes": {
            "images": "{split}/images/*.tif",
            "masks": "{split}/masks/{stem}.tif",
            "bands": ["B2", "B3", "B4", "B8", "B11", "B12"],
            "classes": {"land": 0, "lake": 1},
        }
    },
}
seconds: Counter[str] = Counter()


def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        started = time.perf_counter()
        result = function(*arguments)
        seconds[name] += time.perf_counter() - started  # type: ignore[assignment]
        return result

    return call


def main() -> None:
    packs.file_checksum = timed("patches, as they are written", packs.file_checksum)
    patches.file_checksum = timed("patches, as they are opened", patches.file_checksum)
    checkpoint.quick_checksum = timed("checkpoints", checkpoint.quick_checksum)
    with tempfile.TemporaryDirectory() as folder:
        write_lakes(Path(folder), {"train": 64, "val": 8, "test": 8}, side=512)
        study = Study.from_settings(settings_from_dict(SETTINGS, []), Path(folder))
        stages.ingest(study)
        for stage in (stages.patch, stages.train, stages.evaluate):
            timed("all", stage)(study)
        size = sum(study.store.sizes("patches").values())
    shares = {name: round(100 * own / seconds["all"], 3) for name, own in seconds.items()}
    print(json.dumps({"patch_mb": size // 10**6, "seconds": seconds, "per_cent": shares}, indent=2))


if __name__ == "__main__":
    main()
