"""GLB (Glacial-Lake-Bench): glacial lakes worldwide, in 19,125 chips of 256 px at 10 m.

All eleven bands are stretched to 0 to 1, the radar chip by chip. Arctic chips may hold HH and HV
as VV and VH. The published split is by chip, so most test chips share a scene with training.
"""

from dataclasses import replace
from pathlib import Path

from cryobench.core.labels import Legend
from cryobench.datasets.builtin import layouts
from cryobench.datasets.declaration import Card, Dataset, Listing, Sample, View

BANDS = ("B2", "B3", "B4", "B8", "B11", "B12", "NDWI", "SLOPE", "ELEVATION", "VV", "VH")
MEAN = (0.214002, 0.226454, 0.253198, 0.285183, 0.303071, 0.279773, 0.537358, 0.324616, 0.425831,
        0.040443, 0.054905)  # fmt: skip
STD = (0.21543, 0.208363, 0.216482, 0.203207, 0.232204, 0.222816, 0.335738, 0.219636, 0.262459,
       0.058419, 0.066123)  # fmt: skip
LEGEND = Legend({"background": [0], "lake": [1]}, ignore=[-1])
SHA256 = "ef47a250d0bd3551c77ca1716967108c4ffa6bd56ae09f21cf02f4857ddfc085"
REVISION = "6e7236ec1145affdefa37877760e78ffbcaf68f8"


def _describe(chip: Sample) -> Sample:
    """A name is <region>_<satellite>_<MGRS tile>_<date>_<n>_L2A_<chip>."""
    scene = chip.name.rpartition("_")[0]
    region, _, acquisition = scene.partition("_")
    return replace(chip, scene=scene, group=acquisition, tags={"region": region}, pixel_metres=10)


def _find(root: Path) -> Listing:
    if found := layouts.in_split_folders(root, "glb", layouts.FOLDERS, 11, LEGEND, _describe):
        return found
    published = "img_dir/{split}", "ann_dir/{split}"
    if found := layouts.in_split_folders(root, "glb", published, 11, LEGEND, _describe):
        found.not_comparable = "Zenodo's test split has 1,907 chips, and the paper's has 1,913"
        return found
    raise layouts.not_found(root, "glb", "img_dir/<split> and ann_dir/<split>", layouts.CONVERTED)


DATASET = Dataset(
    name="glb",
    bands=BANDS,
    legend=LEGEND,
    lakes="lake",
    cut_from_scenes=True,
    find=_find,
    published_samples=19_125,
    folders=("data/glb",),
    ranges=dict.fromkeys(BANDS, (0, 1)),
    recipes={"paper": View(mean=MEAN, std=STD)},
    card=Card(
        summary="Glacial lakes worldwide in Sentinel-2, Sentinel-1 and terrain layers",
        source="https://zenodo.org/records/17917359",
        licence="CC BY 4.0",
        credit="Labelled by the authors of doi:10.5194/essd-2026-474",
        grouping="a chip's scene is its name without the last field",
        downloads=(layouts.authors_archive("GLB", SHA256, REVISION),),
        gigabytes=44.3,
    ),
)
