"""SICD: the stage of development of sea ice, from AI4Arctic's ready-to-train scenes.

Each scene is about 5,000 px a side at 80 m, and is standardised already. 255 marks land, no data
and polygons with no dominant type. The paper does not say what its third band is.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cryobench.config import SplitSettings
from cryobench.core.bands import RGB
from cryobench.core.errors import DataError
from cryobench.core.labels import Decoded, Legend
from cryobench.core.tiling import Box
from cryobench.datasets.builtin import layouts
from cryobench.datasets.declaration import Card, Dataset, Download, Listing, Sample, View
from cryobench.datasets.splits import cut_splits
from cryobench.geo.ground import Place

VARIABLES = {
    "HH": "nersc_sar_primary",
    "HV": "nersc_sar_secondary",
    "INCIDENCE": "sar_incidenceangle",
}
CLASSES = (
    "open water",
    "new ice",
    "young ice",
    "thin first-year ice",
    "thick first-year ice",
    "old ice",
)
LEGEND = Legend({name: [index] for index, name in enumerate(CLASSES)}, ignore=[255])
TILE = 512
SERVICES = {"dmi": "Greenland", "cis": "Canada"}
HUB = "https://huggingface.co/datasets/torchgeo/ai4artic-sea-ice-challenge/resolve/main"
MD5 = {
    "train.tar.gzaa": "847ea12d0a5100f0a00af4bb110404b4",
    "train.tar.gzab": "3f4770c586487dc681d1d216c7003f2c",
    "test.tar.gz": "bca98ec6734783aa6f005382549a0d21",
}


class _Scene:
    place: Place | None = None

    def __init__(self, files: list[Path], bands: list[Any], chart: Any) -> None:
        self.files, self._bands, self._chart = files, bands, chart
        self.shape: tuple[int, int] = chart.shape
        if any(band.shape != self.shape for band in bands):
            raise DataError(f"{files[0]}: the radar and the SOD chart differ in size")

    def read(self, box: Box) -> Decoded:
        from cryobench.datasets.pairs import as_published

        image = np.stack([band[box.slices] for band in self._bands], dtype=np.float32)
        chart = self._chart[box.slices]
        return as_published(image, LEGEND.decode(chart, self.files[1], np.isnan(chart)))


@contextmanager
def _open(scene: Path, labels: Path) -> Iterator[_Scene]:
    import h5netcdf

    with ExitStack() as stack:
        try:
            radar, charts = (stack.enter_context(h5netcdf.File(p, "r")) for p in (scene, labels))
            bands, chart = [radar[name] for name in VARIABLES.values()], charts["SOD"]
        except (OSError, KeyError) as error:
            raise DataError(
                f"{scene} is not a ready-to-train scene ({error}). Get it again"
            ) from error
        yield _Scene([scene, labels], bands, chart)


def _describe(scene: Sample) -> Sample:
    """A name is <YYYYMMDDThhmmss>_<ice service>_prep."""
    time, *rest = scene.name.split("_")
    if not (rest and rest[0] in SERVICES):
        return scene
    return replace(scene, group=time[:8], tags={"region": SERVICES[rest[0]]}, pixel_metres=80)


def _find(root: Path) -> Listing:
    listing = layouts.in_split_folders(root, "sicd", layouts.FOLDERS, 3, LEGEND, _describe)
    listing = listing or _publishers(root)
    listing.samples = [layouts.as_scene(scene, TILE) for scene in listing.samples]
    return listing


def _publishers(root: Path) -> Listing:
    scenes, folder = [], root / "data" / "sicd"
    for path in sorted(folder.rglob("[!.]*_prep.nc")):
        reference = path.with_name(f"{path.stem}_reference.nc")
        is_test = reference.exists() or "test" in path.relative_to(folder).parts
        labels = reference if is_test else path
        opener = partial(_open, path, labels)
        scenes.append(
            _describe(Sample(path.stem, "test" if is_test else "train", (path, labels), opener))
        )
    if {scene.split for scene in scenes} != {"train", "test"}:
        published = "*_prep.nc with *_prep_reference.nc for test"
        raise layouts.not_found(root, "sicd", published, layouts.CONVERTED)
    # Here and not later, because a scene's split decides how it is tiled.
    days = [scene.group for scene in scenes if scene.split == "train"]
    split_of = cut_splits(days, ["train", "test"], SplitSettings())
    return Listing(
        [replace(s, split=split_of[s.group]) if s.split == "train" else s for s in scenes],
        not_comparable="the paper's split and third band are not known: our val is a seeded tenth "
        "of the training days, and our third band is the incidence angle",
        unpublished_bands=(2,),
    )


DATASET = Dataset(
    name="sicd",
    bands=tuple(VARIABLES),
    legend=LEGEND,
    find=_find,
    published_samples=532,
    folders=("data/sicd",),
    tile_side=TILE,
    view=View(band_map=dict(zip(RGB, VARIABLES, strict=True))),
    recipes={
        "paper": View(
            band_map=dict(zip(RGB, VARIABLES, strict=True)),
            own_bands={"dofa": ("VV", "VH")},
            variants={"croma": "sar", "terramind": "sar", "s12_mae": "optical"},
            mean=(-0.16381396, -0.22024433, -0.12),
            std=(0.61435765, 0.37416646, 0.12),
        )
    },
    card=Card(
        summary="Sea-ice stage of development in Sentinel-1 radar",
        source="https://doi.org/10.11583/DTU.21316608",
        licence="CC BY 4.0",
        credit="Charted by the Greenland and Canadian ice services, for the AI4Arctic challenge",
        grouping="a file is a scene, and the scenes of a day are a group",
        downloads=tuple(Download(file, f"{HUB}/{file}", f"md5:{md5}") for file, md5 in MD5.items()),
        gigabytes=62.5,
    ),
)
