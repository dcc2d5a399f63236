"""A scene to be mapped, read by the same rules as the files that the model was trained on."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from os import PathLike
from pathlib import Path

import numpy as np

from cryobench.core.bands import WAVELENGTHS, canonical
from cryobench.core.boxes import Box
from cryobench.core.errors import DataError
from cryobench.core.pixels import Decoded, Pixels, combine
from cryobench.core.progress import count
from cryobench.experiment.exports import File, ModelRecord
from cryobench.geo.georeference import Georeference
from cryobench.geo.reading.images import Image, UntaggedFillError
from cryobench.geo.reading.layers import ArrayLayer, Layer, RasterLayer, open_layer
from cryobench.geo.values import ValueRules

# Several files are the bands of one scene.
Imagery = np.ndarray | File | Sequence[File]


def files_of(source: File | Sequence[File]) -> list[Path]:
    return [Path(source)] if isinstance(source, str | PathLike) else list(map(Path, source))


class Scene:
    def __init__(
        self,
        layers: Sequence[Layer],
        model: ModelRecord,
        bands: Sequence[str] | None,
        nodata: Sequence[float] | None,
    ) -> None:
        first = layers[0]
        self.name, self.shape = str(first.path), first.shape
        self.georeference = (
            Georeference.of(first.file) if isinstance(first, RasterLayer) else Georeference()
        )
        self.warnings: list[str] = []
        names = self._names_in_files(layers, model.bands, bands) or _by_position(
            layers, model.bands, bands
        )
        spelt = [canonical(name) for name in names]
        self._order = [spelt.index(canonical(band)) for band in model.bands]

        def by_file_band(
            numbers: Sequence[float] | None, neutral: float
        ) -> tuple[float, ...] | None:
            if numbers is None:
                return None
            given = np.full(len(names), neutral)
            given[self._order] = numbers
            return tuple(given)

        declared = model.values
        rules = ValueRules(
            nodata=declared.nodata if nodata is None else (*(declared.nodata or ()), *nodata),
            scale=by_file_band(declared.scale, 1.0),
            offset=by_file_band(declared.offset, 0.0),
        )
        self._image = Image(layers, names, rules)

    def read(self, box: Box) -> Pixels:
        """Its labels are 0, or NO_DATA."""
        try:
            image, no_data = self._image.read(box)
        except UntaggedFillError as error:
            raise DataError(f"{error.fact}. Tag it, or give --nodata={error.value}") from error
        return combine(Decoded(image[self._order], np.zeros(no_data.shape, np.uint8), no_data))

    def _names_in_files(
        self, layers: Sequence[Layer], wanted: Sequence[str], given: Sequence[str] | None
    ) -> Sequence[str]:
        """`wanted` if the files name them all. Names that `given` replaces are cleared."""
        own = [name for layer in layers for name in layer.names if name]
        spelt = list(map(canonical, own))
        if given and len(given) in _band_counts(layers):
            if sorted(spelt) != sorted(map(canonical, given)):
                if own:
                    self.warnings.append(f"--bands replaces its own names, {', '.join(own)}")
                for layer in layers:
                    layer.names = ()
                return ()
            if spelt != list(map(canonical, given)):
                self.warnings.append(f"it names its bands {', '.join(own)}, so --bands is not used")
        if any(spelt.count(canonical(band)) != 1 for band in wanted):
            return ()
        # Landsat numbers its bands otherwise.
        pairs = ((band, own[spelt.index(canonical(band))]) for band in wanted)
        if aliases := [
            f"{b} from {n}" for b, n in pairs if n[1:].isdigit() and not b[1:].isdigit()
        ]:
            self.warnings.append(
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
    """An order is never guessed, since a wrong one gives a plausible map."""
    where = " with ".join(str(layer.path) for layer in layers)
    takes = f"the model takes {count(len(wanted), 'band')}: {', '.join(wanted)}"
    own = [name for layer in layers for name in layer.names if name]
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


@contextmanager
def open_scene(
    source: Imagery, model: ModelRecord, bands: Sequence[str] | None, nodata: Sequence[float] | None
) -> Iterator[Scene]:
    counts = [len(bands or model.bands)]
    with ExitStack() as stack:
        if isinstance(source, np.ndarray):
            layers: list[Layer] = [ArrayLayer(Path("the array"), source, counts, first_wins=True)]
        else:
            if not (files := files_of(source)):
                raise DataError("no image was given")
            counts = list(range(1, counts[0] + 1)) if len(files) > 1 else counts
            layers = [stack.enter_context(open_layer(_existing(f), None, counts)) for f in files]
        yield Scene(layers, model, bands, nodata)


def _existing(path: Path) -> Path:
    if not path.is_file():
        found = "is a folder. Name its files, as in scenes/*.tif" if path.is_dir() else "is absent"
        raise DataError(f"{path} {found}")
    return path
