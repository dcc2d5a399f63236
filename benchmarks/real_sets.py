"""Studies of the three real sets on which probes and halving are measured. docs/results.md says
where to get their files."""

import argparse
from pathlib import Path
from typing import Any

from cryobench.config.loading import settings_from_dict
from cryobench.experiment.study import Study

ENCODER = "resnet18.a1_in1k"
STEPS, BATCH, CROP = 400, 4, 128
NAMES = ("ponds", "caffe", "everest")


def declarations(data: Path, work: Path) -> dict[str, dict[str, Any]]:
    scenes = work / "every_third_caffe_scene"
    scenes.mkdir(parents=True, exist_ok=True)
    for path in sorted(data.glob("caffe_256/sar_256/train/*.png"))[::3]:
        if not (scenes / path.name).is_symlink():
            (scenes / path.name).symlink_to(path)
    everest = data / "everest_landsat_rgi"
    return {
        "ponds": {
            "images": data / "sea_ice_tir/{split}_images.npy",
            "masks": data / "sea_ice_tir/{split}_masks.npy",
            "bands": ["TIR"],
            "classes": {"melt pond": 0, "sea ice": 1, "open water": 2},
            "split": {"val": ["train_images_0009", "train_images_0010"]},
        },
        "caffe": {
            "images": scenes / "*.png",
            "masks": data / "caffe_256/zones_processed_256/train/{stem}_zones.png",
            "bands": ["SAR"],
            "classes": {"no information": 1, "rock": 2, "glacier": 3, "ocean and melange": 4},
            "nodata": [],
            "group": "^([^_]+)_",
            "split": {"val": "Jorum", "test": "JAC"},
        },
        "everest": {
            "images": [everest / "*_RGB.tif", everest / "{stem}_B4.tif"],
            "masks": everest / "15_rgi60_glacier_outlines.gpkg",
            "bands": ["red", "green", "blue", "nir"],
            "classes": {"other": 0, "glacier": 1},
        },
    }


def study_of(name: str, data: Path, work: Path, seeds: list[int], *overrides: str) -> Study:
    """A ResNet-18 under `best`, until the overrides say otherwise."""
    settings = {
        "recipe": "best",
        "device": "cpu",
        "grid": {
            "datasets": [name],
            "encoders": [f"timm:{ENCODER}"],
            "protocols": ["finetune"],
            "seeds": seeds,
        },
        "train": {"steps": STEPS, "batch_size": BATCH, "crop": CROP},
        "datasets": {name: declarations(data.resolve(), work.resolve())[name]},
    }
    return Study.from_settings(settings_from_dict(settings, overrides), work)


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--sets", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    return parser
