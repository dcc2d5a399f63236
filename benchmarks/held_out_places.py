"""Six sets of real imagery, each cut by place in three ways. Two cuts are reported, and the third,
whose test shares no ground with theirs, is for tuning. docs/results.md says where to get them."""

import csv
import warnings
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyogrio
import rasterio
import shapely
from pyproj import Transformer
from rasterio.errors import NotGeoreferencedWarning
from rasterio.features import rasterize

CUTS = ("a", "b", "tuning")


class Scene(NamedTuple):
    place: str
    image: np.ndarray
    mask: np.ndarray


class RealSet(NamedTuple):
    """`tests` has the places that each cut tests on. The last scene of the rest validates."""

    scenes: Callable[[Path], Iterator[Scene]]
    declaration: dict[str, Any]
    tests: tuple[str, str, str]


def _read(path: Path) -> np.ndarray:
    with rasterio.open(path) as file:
        return file.read()


def _write(path: Path, values: np.ndarray) -> None:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        count, height, width = values.shape
        with rasterio.open(path, "w", "GTiff", width, height, count, dtype=values.dtype) as file:
            file.write(values)


def _ponds(data: Path) -> Iterator[Scene]:
    for split in "test", "train":
        arrays = (np.load(data / f"sea_ice_tir/{split}_{kind}.npy") for kind in ("images", "masks"))
        for number, (image, mask) in enumerate(zip(*arrays, strict=True)):
            place = "early" if number < 5 else "late"
            yield Scene("test" if split == "test" else place, image[None], mask)


def _caffe(data: Path) -> Iterator[Scene]:
    for path in sorted(data.glob("caffe_256/sar_256/train/*.png"))[::3]:
        mask = _read(data / f"caffe_256/zones_processed_256/train/{path.stem}_zones.png")
        yield Scene(path.stem.partition("_")[0], _read(path), mask[0])


def _everest(data: Path) -> Iterator[Scene]:
    folder = data / "everest_landsat_rgi"
    files = [folder / f"LE71400412000304SGS00_{bands}.tif" for bands in ("RGB", "B4")]
    image, outlines = np.concatenate([*map(_read, files)]), next(folder.glob("*.gpkg"))
    with rasterio.open(files[0]) as file:
        onto = Transformer.from_crs(4326, file.crs, always_xy=True).transform
        shapes = shapely.from_wkb(pyogrio.raw.read(outlines)[2])
        shapes = shapely.transform(shapes, onto, interleaved=False)
        mask = rasterize(shapes, file.shape, transform=file.transform, dtype="uint8")
    parts = {
        "middle": np.s_[:527, 240:560],
        "west": np.s_[:, :240],
        "east": np.s_[:, 560:],
        "south": np.s_[527:, 240:560],
    }
    yield from (Scene(place, image[:, *part], mask[part]) for place, part in parts.items())


def _listed(name: str, every: int = 1) -> Callable[[Path], Iterator[Scene]]:
    def scenes(data: Path) -> Iterator[Scene]:
        with (data / name / "scenes.csv").open() as file:
            rows = [row for row in csv.DictReader(file) if not row.get("suspect")]
        for row in rows[::every]:
            image, mask = (
                _read(data / name / f"{k}/{row['stem']}.tif") for k in ("images", "masks")
            )
            yield Scene(row["group"], image, mask[0])

    return scenes


SETS = {
    "ponds": RealSet(
        _ponds,
        {"bands": ["TIR"], "classes": {"melt pond": 0, "sea ice": 1, "open water": 2}},
        ("test", "early", "late"),
    ),
    "caffe": RealSet(
        _caffe,
        {
            "bands": ["SAR"],
            "classes": {"no information": 1, "rock": 2, "glacier": 3, "ocean": 4},
            "nodata": [],
        },
        ("JAC", "DBE", "Jorum"),
    ),
    "everest": RealSet(
        _everest,
        {"bands": ["red", "green", "blue", "nir"], "classes": {"other": 0, "glacier": 1}},
        ("east", "west", "middle"),
    ),
    "lakes": RealSet(
        _listed("glacial_lakes_s1_series", every=3),
        {"bands": ["VV"], "classes": {"other": 0, "lake": 1}, "nodata": 0},
        ("gokyo tshorolpa", "tilicho", "chamlang notimja"),
    ),
    "debris": RealSet(
        _listed("debris_glaciers_s2"),
        {
            "bands": [
                *("blue", "green", "red", "nir", "swir1", "thermal"),
                *("coherence", "slope", "elevation"),
            ],
            "classes": {"other": 0, "debris": 1},
        },
        ("zanskar_south", "east", "khumbu zanskar_north"),
    ),
    "slumps": RealSet(
        _listed("thaw_slumps_s1s2"),
        {"bands": ["B2", "B3", "B4", "B8", "VV", "VH"], "classes": {"other": 0, "slump": 255}},
        ("lena nw_canada", "alaska yamal", "gydan taymyr chukotka"),
    ),
}


def _chips(scene: Scene, side: int | None) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """With the end of each one's name. The last of a row or a column reaches back to be whole."""
    if side is None:
        yield "", scene.image, scene.mask[None]
        return
    starts = ({min(at, max(n - side, 0)) for at in range(0, n, side)} for n in scene.mask.shape)
    for top, left in product(*starts):
        part = np.s_[:, top : top + side, left : left + side]
        yield f"_{top}_{left}", scene.image[part], scene.mask[None][part]


def write_cut(
    name: str, cut: str, data: Path, folder: Path, chip: int | None = None
) -> dict[str, Any]:
    """As a user would have it: a folder for each split. Returns the dataset's declaration. With
    `chip`, the training scenes are cut into files of that side."""
    own = SETS[name]
    with warnings.catch_warnings(category=NotGeoreferencedWarning, action="ignore"):
        scenes, tested = list(own.scenes(data)), own.tests[CUTS.index(cut)].split()
        last = max(at for at, scene in enumerate(scenes) if scene.place not in tested)
        for at, scene in enumerate(scenes):
            split = "test" if scene.place in tested else "val" if at == last else "train"
            for end, image, mask in _chips(scene, chip if split == "train" else None):
                _write(folder / split / "images" / f"{scene.place}_{at:03}{end}.tif", image)
                _write(folder / split / "masks" / f"{scene.place}_{at:03}{end}.tif", mask)
    paths = {"images": "{split}/images/*.tif", "masks": "{split}/masks/{stem}.tif"}
    return paths | own.declaration
