"""What the fixtures are made from, and is too large to keep. All of it is synthetic."""

import json
import sqlite3
import zlib
from contextlib import closing
from itertools import product
from unittest.mock import patch

import numpy as np
import pyogrio.raw
import rasterio
import shapely
import torch
from safetensors.torch import save_file
from torchvision.models import resnet18

from cryobench.datasets.synthetic import write_lakes

EXAMPLE = ["grid.encoders=false_colour", "grid.protocols=frozen"]
UNFINISHED = ["grid.encoders=patches", "grid.protocols=finetune", "grid.seeds=1"]
# Studies of the built-in encoders, of which only the keys are kept.
KEYED = [
    [
        "grid.encoders=[unet, vit, croma, dofa, gfm_swin, prithvi, remoteclip, satlasnet, "
        "scale_mae, spectralgpt, s12_moco, s12_dino, s12_mae, s12_data2vec, terramind, prithvi_v2, "
        "'timm:resnet18.a1_in1k', other]",
        "encoders.other={base: prithvi, weights: random, normalisation: pretraining, taps: [1, 2]}",
        "grid.protocols=[few_shot, finetune]",
        f"recipe={recipe}",
        f"train.precision={precision}",
    ]
    for recipe, precision in product(("paper", "fair"), ("fp32", "bf16"))
    if (recipe, precision) != ("paper", "bf16")
]


def write_scenes(folder):
    write_lakes(folder / "data", {"train": 6, "val": 2, "test": 2}, side=32)


def write_dated_scenes(folder):
    """Five summers of one basin, in which rock takes over from the west. One has a gap."""
    with rasterio.open(folder / "data/train/images/basin000.tif") as file:
        image, profile, names, bounds = file.read(), file.profile, file.descriptions, file.bounds
    with rasterio.open(folder / "data/train/masks/basin000.tif") as file:
        rock = image[:, file.read(1) == 0].mean(axis=1)[:, None, None]
    (folder / "scenes").mkdir()
    for step in range(5):
        image[:, :, : 5 * step] = rock
        path = folder / "scenes" / f"basin_{2019 + step}-08-15.tif"
        with rasterio.open(path, "w", **profile | {"nodata": 0}) as file:
            file.write(image * (np.arange(32)[:, None] < (28 if step == 2 else 32)))
            file.descriptions = names
    west, south, east, north = bounds
    boxes = {
        "north": (west, north - 160, east, north),
        "south": (west, south, east, north - 160),
        "elsewhere": (east + 500, south, east + 800, north),
    }
    features = [
        {
            "type": "Feature",
            "properties": {"name": name},
            "geometry": shapely.geometry.mapping(shapely.box(*box)),
        }
        for name, box in boxes.items()
    ]
    crs = {"type": "name", "properties": {"name": "EPSG:32645"}}
    zones = {"type": "FeatureCollection", "crs": crs, "features": features}
    (folder / "zones.geojson").write_text(json.dumps(zones))
    return sorted((folder / "scenes").iterdir())


def label_points(points, mask):
    """From the synthetic mask, as a labeller would in a GIS."""
    _, ids, shapes, _ = pyogrio.raw.read(points, return_fids=True)
    with rasterio.open(mask) as file:
        found = [
            value for [value] in file.sample(shapely.get_coordinates(shapely.from_wkb(shapes)))
        ]
    with closing(sqlite3.connect(points)) as database, database:
        # The triggers of a GeoPackage's index name these, and do not call them here.
        for name in ("IsEmpty", "MinX", "MaxX", "MinY", "MaxY"):
            database.create_function(f"ST_{name}", 1, lambda _: 0)
        rows = [(("land", "lake")[value], int(n)) for value, n in zip(found, ids, strict=True)]
        database.executemany("UPDATE points SET reference = ? WHERE fid = ?", rows)


def scenes_by_name(module="geo.sources"):
    """A map knows its scene by its path, and a fixture is used in other folders than its own."""
    by_name = property(lambda scene: scene.stem)
    return patch(f"cryobench.{module}.UnopenedScene.identity", by_name)


def write_weights(encoder, folder):
    """From a random stream that NumPy has frozen, so that the file's hash never moves."""
    from toy_encoders import Stack

    module = resnet18() if encoder == "false_colour" else Stack(3, 4, (4, 1, 1, 1))
    state = module.state_dict()
    for name, tensor in state.items():
        if tensor.ndim > 1:
            values = np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, tensor.shape)
            state[name] = torch.from_numpy(values * (6 / tensor[0].numel()) ** 0.5).float()
        elif name.endswith("bias"):
            state[name] = torch.zeros_like(tensor)
    save_file(state, folder / f"{encoder}.safetensors")
    return folder / f"{encoder}.safetensors"
