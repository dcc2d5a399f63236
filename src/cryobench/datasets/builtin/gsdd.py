"""GSDD: supraglacial debris in 1,876 tiles of 512 px, with ten bands that lie in 0 to 1.

That the files hold the bands in the order in which the makers list them is inferred from their
statistics. Only the authors' layout is known.
"""

from pathlib import Path

from cryobench.core.labels import Legend
from cryobench.datasets.builtin import layouts
from cryobench.datasets.declaration import Card, Dataset, Listing, View

BANDS = ("B2", "B3", "B4", "B8", "B11", "B12", "NDRI", "SLOPE", "ELEVATION", "VELOCITY")
LEGEND = Legend({"background": [0], "debris": [1]}, ignore=[-1])
# The paper passes the four derived layers as Sentinel-2 bands.
PAPER_NAMES = {"B8A": "NDRI", "B5": "SLOPE", "B6": "ELEVATION", "B7": "VELOCITY"}
SHA256 = "38e624369e0b20751386f8c8f5768257158c259fffa6b987cd150e65166288eb"


def _find(root: Path) -> Listing:
    folders = "{split}/image", "{split}/mask"
    if found := layouts.in_split_folders(root, "gsdd", folders, len(BANDS), LEGEND):
        return found
    raise layouts.not_found(root, "gsdd", "<split>/image and <split>/mask")


DATASET = Dataset(
    name="gsdd",
    bands=BANDS,
    legend=LEGEND,
    find=_find,
    published_samples=1_876,
    folders=("data/gsdd",),
    ranges=dict.fromkeys(BANDS, (0, 1)),
    scenes_known=False,
    recipes={
        "paper": View(
            band_map=PAPER_NAMES,
            own_bands={"dofa": (*BANDS[:6], *PAPER_NAMES)},
            mean=(0.2004, 0.2163, 0.2235, 0.2415, 0.183, 0.1761, 0.1813, 0.4101, 0.4689, 0.1117),
            std=(0.1966, 0.1941, 0.1919, 0.1762, 0.1627, 0.1567, 0.3303, 0.2306, 0.3337, 0.1794),
        )
    },
    card=Card(
        summary="Supraglacial debris in Sentinel-2, terrain and velocity layers",
        source="https://zenodo.org/records/17161810",
        licence="not known; see the source",
        credit="Labelled by the authors of doi:10.1016/j.srs.2025.100319",
        grouping="none: the tiles' scenes are not known",
        downloads=(layouts.authors_archive("GSDD", SHA256),),
        gigabytes=15.1,
    ),
)
