"""Datasets whose `bands` are numbered as Landsat does, offered to encoders that count as
Sentinel-2 does. Only the view changes, so what was trained rightly keeps its key."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cryobench.config import FolderSettings
from cryobench.core.bands import RGB, WAVELENGTHS, canonical, common
from cryobench.core.errors import DataError
from cryobench.datasets import patterns
from cryobench.datasets.declaration import Dataset
from cryobench.geo.products.names import Landsat, as_landsats, landsat_of, product_part, renumbered
from cryobench.geo.products.remote import is_url

# In micrometres, for the bands that Sentinel-2 lacks.
LANDSAT_WAVELENGTHS = WAVELENGTHS | {"PAN": 0.59, "TIR2": 12.0}


def with_meanings(dataset: Dataset, meanings: Sequence[str]) -> Dataset:
    """The user's own `band_map` and `wavelengths` still win."""
    changed = renumbered(dataset.bands, meanings or dataset.bands)
    # A lone band fills red, green and blue whatever it is.
    spared = RGB if len(dataset.bands) == 1 else ()
    offered: dict[str, str | None] = {canonical(b): None for b, _ in changed if b not in spared}
    offered |= {common(meaning): band for band, meaning in changed}
    view = dataset.view
    view = replace(
        view,
        band_map={k: band for k, band in offered.items() if k in WAVELENGTHS} | {**view.band_map},
        wavelengths={b: LANDSAT_WAVELENGTHS[common(m)] for b, m in changed} | {**view.wavelengths},
    )
    return replace(dataset, view=view, meanings=tuple(meanings))


def meanings_at_a_glance(settings: FolderSettings, root: Path) -> tuple[str, ...]:
    """From the name of the first file, before any ingest. Empty if that does not tell."""
    firsts = [
        found
        for pattern in settings.image_patterns
        if not is_url(pattern) and (found := patterns.first(pattern, root))
    ]
    if not firsts or not (sensor := landsat_of(firsts[0].name)):
        return ()
    is_whole = len(firsts) == 1 and len(settings.bands) > 1 and product_part(firsts[0].name)
    try:
        meanings = meanings_in_files(sensor, settings.bands, [] if is_whole else firsts)
    except DataError:
        # Ingest reports a file that cannot be read.
        return ()
    return () if meanings == tuple(settings.bands) else meanings


def meanings_in_files(
    sensor: Landsat, bands: Sequence[str], files: Sequence[Path]
) -> tuple[str, ...]:
    """Of the bands of one scene whose files are named after `sensor`."""
    meanings = as_landsats(sensor, bands, [file.name for file in files])
    if renumbered(bands, meanings):
        # Numbers that pick among bands called red, green and so on can only be Sentinel-2's.
        own = [name for file in files for name, meant in named_bands(file) if name == meant]
        if {*map(canonical, bands)} <= {*map(canonical, own)}:
            return tuple(bands)
    return tuple(meanings)


def named_bands(file: Path) -> list[tuple[str, str]]:
    """Each band that a plain raster names, with what that name means in this file."""
    from cryobench.geo.reading.layers import open_layer
    from cryobench.geo.reading.overlays import landsat_band_names

    if file.suffix.lower() not in (".tif", ".tiff", ".vrt", ".jp2", ".img"):
        return []
    with open_layer(file, None, ()) as layer:
        pairs = zip(layer.names, landsat_band_names(layer), strict=True)
        return [(own, meant) for own, meant in pairs if own and meant]
