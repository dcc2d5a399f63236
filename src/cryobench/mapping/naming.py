"""Which of a plain raster's bands are the model's. An order is never guessed, since a wrong one
gives a plausible map."""

from collections.abc import Sequence
from typing import NamedTuple

from cryobench.core.bands import WAVELENGTHS, canonical
from cryobench.core.errors import DataError
from cryobench.core.progress import count
from cryobench.experiment.exports import ModelRecord
from cryobench.geo.products.names import as_landsats, landsat_of, renumbered
from cryobench.geo.reading.layers import Layer
from cryobench.geo.reading.overlays import landsat_band_names


class Naming(NamedTuple):
    """`names` are the bands to read, and `wanted` are the model's in the same terms."""

    names: Sequence[str]
    wanted: Sequence[str]
    warnings: list[str]


def name_bands(layers: Sequence[Layer], model: ModelRecord, given: Sequence[str] | None) -> Naming:
    """`given` is --bands. The layers' own names are changed where they would mislead."""
    warnings: list[str] = []
    wanted, given = _in_one_numbering(layers, model, given, warnings)
    names = _names_in_files(layers, wanted, given, warnings) or _by_position(layers, wanted, given)
    return Naming(names, wanted, warnings)


def _covers(names: Sequence[str], wanted: Sequence[str]) -> bool:
    return {*map(canonical, wanted)} <= {*map(canonical, names)}


def _own_names(layers: Sequence[Layer]) -> list[str]:
    return [name for layer in layers for name in layer.names if name]


def _in_one_numbering(
    layers: Sequence[Layer], model: ModelRecord, given: Sequence[str] | None, warnings: list[str]
) -> tuple[Sequence[str], Sequence[str] | None]:
    """The model's bands and `given`, with Landsat's numbers as common names on both sides."""
    sensor, own = landsat_of(layers[0].path.name), _own_names(layers)
    meanings = model.meanings
    if sensor is None:
        if renumbered(model.bands, meanings) and not _covers(given or own, meanings):
            if _covers(given or own, model.bands) and model.origin:
                warnings.append(f"its band numbers are read as {model.origin.sensors[0]}'s")
            return model.bands, given
        return meanings, given

    # A model that did not record its sensor may count as this file does, or as Sentinel-2.
    if model.origin is None and _covers(given or own, model.bands):
        meant = as_landsats(sensor, model.bands, [layer.path.name for layer in layers])
        if changed := renumbered(model.bands, meant):
            warnings.append(
                f"in {sensor.name}, {', '.join(f'{b} is {m}' for b, m in changed)}, and the model "
                "does not say whose numbers it was trained on. Check that, or export it again"
            )
        if given or meant != list(model.bands):
            return model.bands, given
    if given:
        meant = as_landsats(sensor, given, [layer.path.name for layer in layers])
        if not _covers(meant, meanings) and not renumbered(model.bands, meanings):
            return model.bands, given
        given = meant
    for layer in layers:
        layer.names = landsat_band_names(layer)
    if changed := renumbered(own, _own_names(layers)) if model.origin is None else []:
        warnings.append(
            f"its band numbers are read as {sensor.name}'s: "
            f"{', '.join(f'{b} is {m}' for b, m in changed)}. If the model was trained on such "
            "files by an earlier version, which took them for Sentinel-2's, train it again"
        )
    return meanings, given


def _names_in_files(
    layers: Sequence[Layer], wanted: Sequence[str], given: Sequence[str] | None, warnings: list[str]
) -> Sequence[str]:
    """`wanted` if the files name them all. Names that `given` replaces are cleared."""
    own = _own_names(layers)
    spelt = list(map(canonical, own))
    if given and len(given) in _band_counts(layers):
        if sorted(spelt) != sorted(map(canonical, given)):
            if own:
                warnings.append(f"--bands replaces its own names, {', '.join(own)}")
            for layer in layers:
                layer.names = ()
            return ()
        if spelt != list(map(canonical, given)):
            warnings.append(f"it names its bands {', '.join(own)}, so --bands is not used")
    if any(spelt.count(canonical(band)) != 1 for band in wanted):
        return ()
    # Landsat numbers its bands otherwise.
    pairs = ((band, own[spelt.index(canonical(band))]) for band in wanted)
    if aliases := [f"{b} from {n}" for b, n in pairs if n[1:].isdigit() and not b[1:].isdigit()]:
        warnings.append(
            f"numbered bands are read as Sentinel-2's: {', '.join(aliases)}. If they are "
            "another sensor's, name them with --bands"
        )
    return wanted


def _band_counts(layers: Sequence[Layer]) -> set[int]:
    """With and without alpha. One band may have been saved as grey RGB, and a palette shows 3."""
    total = sum(layer.count for layer in layers)
    opaque = total - sum(layer.alpha is not None for layer in layers)
    return {total, opaque, 1 if opaque == 3 else 3 if layers[0].palette is not None else total}


def _by_position(
    layers: Sequence[Layer], wanted: Sequence[str], given: Sequence[str] | None
) -> Sequence[str]:
    where = " with ".join(str(layer.path) for layer in layers)
    takes = f"the model takes {count(len(wanted), 'band')}: {', '.join(wanted)}"
    own = _own_names(layers)
    total, may_fit = sum(layer.count for layer in layers), _band_counts(layers)
    if given is not None:
        spelt = list(map(canonical, given))
        if len(given) not in may_fit:
            raise DataError(f"{where} has {count(total, 'band')}, but --bands names {len(given)}")
        if lacking := [band for band in wanted if spelt.count(canonical(band)) != 1]:
            raise DataError(f"{where}: --bands must name {', '.join(lacking)} once, as {takes}")
        return given
    if len(wanted) == 1 and 1 in may_fit and not {*map(canonical, own)} & WAVELENGTHS.keys():
        return wanted
    has = f"{where} has {count(total, 'band')} ({', '.join(own) or 'with no name'}), and {takes}"
    if total < len(wanted) and len(wanted) not in may_fit:
        raise DataError(f"{has}. If they are in several files, give those with --stack")
    example = [*wanted, *(f"other{n}" for n in range(1, total - len(wanted) + 1))]
    raise DataError(f"{has}. Name the file's bands in its order, as in --bands {','.join(example)}")
