"""From stored pixels to logits, by sliding windows. Training, testing and maps all come here."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import groupby, islice, product

import numpy as np
import torch
from torch import Tensor

from cryobench.core.bands import Channel, linear_for_decibels
from cryobench.core.errors import CryobenchError, DataError, DivergedError
from cryobench.core.labels import IGNORED, NO_DATA, Pixels
from cryobench.core.progress import log
from cryobench.core.tiling import Box, window_offsets
from cryobench.inference.devices import Arithmetic, describe_machine, is_out_of_memory, read_ahead
from cryobench.inference.features import FeatureCache, WindowFeatures, features_key
from cryobench.inference.records import Normalisation
from cryobench.models.segmenter import Segmenter
from cryobench.models.spec import ModelSpec, TrainingSpec

# Even fresh snow is not this far from what a model was trained on.
MOST_DEVIATIONS_OFF = 10
MOST_TIMES_SMALLER = 50
# On a CPU a larger batch is no quicker, and would take most of the memory.
CPU_PIXELS_AT_ONCE, GPU_PIXELS_AT_ONCE = 2**18, 2**21

Corner = tuple[int, int]


class Inputs:
    """Picks an encoder's bands and standardises them. Absent bands, pixels with no data and
    padding are all 0, which is the band's mean."""

    def __init__(
        self,
        channels: Sequence[Channel],
        normalisation: Normalisation,
        window: tuple[int, int],
        is_rounded: bool = False,
    ) -> None:
        self.window, self.normalisation = window, normalisation
        normalisation = normalisation.rounded() if is_rounded else normalisation
        self._channels = len(channels)
        self._empty = [slot for slot, c in enumerate(channels) if c.index is None]
        self._runs = list(_runs(channels))
        moments = torch.tensor([_moments(c, normalisation) for c in channels], dtype=torch.float32)
        self.mean, self.std = moments.T[:, :, None, None]

    def batch(self, crops: Sequence[tuple[Pixels, tuple[int, int]]]) -> Pixels:
        """The windows with these top left corners, padded right and bottom if a tile is smaller.

        Each band goes from its memory map straight to its place, with no copy between.
        """
        images = np.empty((len(crops), self._channels, *self.window), np.float32)
        labels = np.full((len(crops), *self.window), IGNORED, np.uint8)
        images[:, self._empty] = 0
        for image, own_labels, (pixels, corner) in zip(images, labels, crops, strict=True):
            rows, cols = Box(*corner, *self.window).slices
            found, source = pixels.labels[rows, cols], pixels.image[:, rows, cols]
            height, width = found.shape
            image[:, height:], image[:, :, width:] = 0, 0
            values = torch.from_numpy(image)[:, :height, :width]
            for slots, bands in self._runs:
                part = values[slots]
                torch.sub(torch.from_numpy(source[bands]), self.mean[slots], out=part)
                part /= self.std[slots]
            own_labels[:height, :width] = found
            if (absent := own_labels == NO_DATA).any():
                image[:, absent], own_labels[absent] = 0, IGNORED
        return Pixels(images, labels)


def _runs(channels: Sequence[Channel]) -> Iterator[tuple[slice, slice]]:
    """Slots and the bands that fill them, as slices: one copy of many bands uses every core."""
    filled = [(slot, c.index) for slot, c in enumerate(channels) if c.index is not None]
    for _, run in groupby(enumerate(filled), lambda e: (e[1][0] - e[0], e[1][1] - e[0])):
        (slot, band), *rest = (pair for _, pair in run)
        yield slice(slot, slot + 1 + len(rest)), slice(band, band + 1 + len(rest))


def _moments(channel: Channel, found: Normalisation) -> tuple[float | None, float]:
    if channel.index is None:
        return 0, 1
    if channel.std:
        return channel.mean, channel.std
    return found.mean[channel.index], found.std[channel.index]


def check_units(channels: Sequence[Channel], found: Normalisation, units: str) -> None:
    """A model's own statistics on data in other units would give a poor but plausible score."""
    if problem := linear_for_decibels(channels, found.mean):
        raise DataError(problem)
    for channel in channels:
        if channel.index is None or channel.mean is None or channel.std is None:
            continue
        mean, std = found.mean[channel.index], found.std[channel.index]
        far = max(abs(mean - channel.mean), std) > MOST_DEVIATIONS_OFF * channel.std
        # On a smaller scale, such as 0 to 1 for 0 to 255, all the values crowd near zero.
        if far or max(abs(mean), std) * MOST_TIMES_SMALLER < abs(channel.mean) + channel.std:
            raise DataError(
                f"band {channel.source} has mean {mean:.4g} and deviation {std:.4g}, but the "
                f"model's statistics are {channel.mean:.4g} and {channel.std:.4g}, in {units}. "
                "Convert the data to those units, or use `normalisation: dataset`"
            )


def window_weights(side: int, overlap: float) -> Tensor:
    """Where windows are blended, they fall towards the edges, which know least of what is round."""
    centres = torch.arange(side) + 0.5
    return torch.minimum(centres, side - centres) / side if overlap else torch.ones(side)


def blend(window: tuple[int, int], overlap: float) -> Tensor:
    """The weight of each pixel of a window."""
    down, along = (window_weights(side, overlap) for side in window)
    return down[:, None] * along


def views(window: tuple[int, int], flips: bool) -> list[tuple[list[int], bool]]:
    """For test-time augmentation: the axes that each view flips, and whether it transposes."""
    axes: list[list[int]] = [[], [-1], [-2], [-2, -1]] if flips else [[]]
    return list(product(axes, [False, True] if flips and window[0] == window[1] else [False]))


def summed_weights(length: int, side: int, overlap: float) -> Tensor:
    """Of the windows over each position."""
    total, weights = torch.zeros(length + side), window_weights(side, overlap)
    for offset in window_offsets(length, side, overlap):
        total[offset : offset + side] += weights
    return total[:length]


class _Canvas:
    """A tile's summed logits. The sum has the same argmax as the mean."""

    def __init__(self, pixels: Pixels, corners: Iterable[Corner]) -> None:
        self.pixels, self.corners = pixels, list(corners)
        self.remaining = len(self.corners)
        self.logits = torch.empty(0)

    def add(self, corner: Corner, logits: Tensor) -> None:
        if self.remaining == len(self.corners):
            self.logits = logits.new_zeros(len(logits), *self.pixels.labels.shape)
        rows, cols = Box(*corner, *logits.shape[1:]).slices
        covered = self.logits[:, rows, cols]
        covered += logits[:, : covered.shape[1], : covered.shape[2]]
        self.remaining -= 1


@dataclass
class Predictor:
    """Runs a model over tiles of any size, in batches of windows that run across tiles."""

    model: Segmenter
    inputs: Inputs
    batch_size: int
    arithmetic: Arithmetic

    def __post_init__(self) -> None:
        self._at_once, self.flips = self.batch_size, False

    @classmethod
    def of(
        cls,
        model: Segmenter,
        spec: TrainingSpec,
        normalisation: Normalisation,
        arithmetic: Arithmetic,
        is_training: bool = False,
    ) -> "Predictor":
        """In the windows that the model is validated, tested and mapped in. While it
        `is_training`, a batch of them has no more pixels than one of crops."""
        own = spec.model.as_mapped
        inputs = Inputs(own.encoder.channels, normalisation, own.window, own.keeps_features)
        pixels = GPU_PIXELS_AT_ONCE if arithmetic.leaves_cores_free else CPU_PIXELS_AT_ONCE
        if is_training:
            pixels = spec.optimisation.batch_size * math.prod(spec.model.window)
        return cls(model, inputs, max(pixels // math.prod(own.window), 1), arithmetic)

    def keep_features(self, spec: ModelSpec, budget_gb: float, most_gb: float = math.inf) -> None:
        """From now on each window is encoded only once, if the model's head keeps features.
        `most_gb` is how much of the budget this process may fill."""
        if not (spec.keeps_features and budget_gb and self.arithmetic.device.type == "cpu"):
            return
        rounding = self.arithmetic.precision, describe_machine(self.arithmetic.device).model_dump()
        inputs = self.inputs.window, self.inputs.normalisation.rounded().model_dump()
        key = features_key(self.model.encoder, spec, inputs, rounding)
        cache = FeatureCache(key, budget_gb * 1e9, most_gb * 1e9)
        self.model.recall = WindowFeatures(cache, self.arithmetic)

    def masks(
        self, tiles: Iterable[Pixels], overlap: float = 0
    ) -> Iterator[tuple[Pixels, np.ndarray]]:
        """Each tile with its predicted class indices, in order."""
        for pixels, logits in self.logits(self._with_corners(tiles, overlap), overlap=overlap):
            yield pixels, class_indices(logits)

    def mean_logits(
        self, tiles: Iterable[Pixels], overlap: float
    ) -> Iterator[tuple[Pixels, Tensor]]:
        """As a map has them."""
        for pixels, logits in self.logits(self._with_corners(tiles, overlap), overlap=overlap):
            down, along = map(summed_weights, logits.shape[1:], self.inputs.window, [overlap] * 2)
            yield pixels, logits / self.arithmetic.put(down[:, None] * along)

    def whole_logits(self, tiles: Iterable[Pixels]) -> Iterator[tuple[Pixels, Tensor]]:
        """From windows that abut, so that each pixel has the logits of just one."""
        height, width = self.inputs.window

        def corners(rows: int, cols: int) -> Iterable[Corner]:
            return product(range(0, rows, height), range(0, cols, width))

        return self.logits((pixels, corners(*pixels.labels.shape)) for pixels in tiles)

    def counts(
        self,
        tiles: Iterable[Pixels],
        classes: int,
        cache: FeatureCache | None = None,
        between_tiles: Callable[[], None] = lambda: None,
    ) -> np.ndarray:
        """The pooled confusion matrix. It is counted on the device, which is waited for once."""
        device = self.arithmetic.device
        counts = torch.zeros((classes + 1) * classes, dtype=torch.int64, device=device)
        finite = torch.ones((), dtype=torch.bool, device=device)
        for pixels, logits in self.logits(self._with_corners(tiles), cache):
            between_tiles()
            # Unscored pixels get a row of their own, since picking them out would be a wait.
            truth = self.arithmetic.put(np.minimum(pixels.labels, classes)).long()
            pairs = (truth * classes + logits.max(dim=0).indices).flatten()
            counts.scatter_add_(0, pairs, pairs.new_ones(()).expand_as(pairs))
            finite &= logits.sum().isfinite()
        _require(finite)
        return counts.view(-1, classes)[:classes].cpu().numpy()

    @torch.no_grad()
    def logits(
        self,
        tiles: Iterable[tuple[Pixels, Iterable[Corner]]],
        cache: FeatureCache | None = None,
        overlap: float = 0,
    ) -> Iterator[tuple[Pixels, Tensor]]:
        """Each tile with the sum of the logits of its windows at these corners. With an
        `overlap`, they are weighted."""
        weights = self.arithmetic.put(blend(self.inputs.window, overlap)) if overlap else None
        canvases = (_Canvas(*tile) for tile in tiles)
        windows = ((canvas, corner) for canvas in canvases for corner in canvas.corners)

        def batches() -> Iterator[tuple[list[tuple[_Canvas, Corner]], list[Tensor], np.ndarray]]:
            groups = iter(lambda: list(islice(windows, self.batch_size)), [])
            for number, batch in enumerate(groups):
                maps = cache.read(number) if cache else []
                needs_pixels = self.model.reads_image or not maps
                crops = [(canvas.pixels, corner) for canvas, corner in batch if needs_pixels]
                yield batch, maps, self._images(crops)

        with self.evaluating(), closing(read_ahead(batches(), self.arithmetic)) as coming:
            for number, (batch, maps, images) in enumerate(coming):
                features, outputs = self._forward(maps, images, len(batch))
                if cache and not maps:
                    cache.write(number, features)
                for (canvas, corner), logits in zip(batch, outputs, strict=True):
                    canvas.add(corner, logits if weights is None else logits * weights)
                    if not canvas.remaining:
                        yield canvas.pixels, canvas.logits

    def evaluating(self) -> AbstractContextManager[None]:
        """Within it the weights are prepared only once, however many tiles are run."""
        return self.model.inference()

    def _images(self, crops: Sequence[tuple[Pixels, Corner]]) -> np.ndarray:
        return self.inputs.batch(crops).image

    def _run(self, maps: Sequence[Tensor], pixels: Tensor) -> tuple[Sequence[Tensor], Tensor]:
        maps = maps or self.model.encode(pixels)
        return maps, self.model.decode(maps, pixels)

    def _with_corners(
        self, tiles: Iterable[Pixels], overlap: float = 0
    ) -> Iterator[tuple[Pixels, Iterable[Corner]]]:
        for pixels in tiles:
            rows, cols = map(window_offsets, pixels.labels.shape, self.inputs.window, [overlap] * 2)
            yield pixels, product(rows, cols)

    def _forward(
        self, maps: Sequence[Tensor], images: np.ndarray, windows: int
    ) -> tuple[list[Tensor], Tensor]:
        """The encoder's maps and the logits, in smaller parts if memory runs out."""
        put = self.arithmetic.put
        while True:
            features, outputs = [], []
            try:
                for start in range(0, windows, self._at_once):
                    part = slice(start, start + self._at_once)
                    with self.arithmetic.autocast():
                        own, logits = self._run([put(m[part]) for m in maps], put(images[part]))
                    outputs.append(logits)
                    features.append(own)
                return list(map(_joined, zip(*features, strict=True))), _joined(outputs)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if self._at_once == 1:
                    raise CryobenchError(
                        f"{self.arithmetic.device} has too little memory for one window of "
                        f"{max(self.inputs.window)} px. Lower train.crop or model.window, or "
                        "use another device"
                    ) from error
            self._at_once = max(1, min(self._at_once, windows) // 2)
            log.warning("out of memory: inference goes on with %d windows at once", self._at_once)


class Ensemble(Predictor):
    """Several models, with test-time augmentation if it `flips`: each window is then also turned.

    It gives the log of the mean probability, so that no overconfident member rules the others.
    The members have one window and one arithmetic, and may each standardise in their own way.
    """

    def __init__(self, members: Sequence[Predictor], flips: bool) -> None:
        first = members[0]
        super().__init__(first.model, first.inputs, first.batch_size, first.arithmetic)
        self.members, self.flips = members, flips
        self._views = views(first.inputs.window, flips)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        with ExitStack() as stack:
            for member in self.members:
                stack.enter_context(member.model.inference())
            yield

    def _images(self, crops: Sequence[tuple[Pixels, Corner]]) -> np.ndarray:
        """The members' inputs, one after another along the channels."""
        return np.concatenate([member.inputs.batch(crops).image for member in self.members], 1)

    def _run(self, maps: Sequence[Tensor], pixels: Tensor) -> tuple[Sequence[Tensor], Tensor]:
        total = None
        for member, own in zip(self.members, pixels.chunk(len(self.members), 1), strict=True):
            for axes, transposes in self._views:
                seen = own.flip(axes).mT if transposes else own.flip(axes)
                found = member.model(seen.contiguous()).log_softmax(dim=1)
                upright = (found.mT if transposes else found).flip(axes)
                total = upright if total is None else torch.logaddexp(total, upright)
        assert total is not None
        return [], total.log_softmax(dim=1)


def ensemble_of(members: Sequence[Predictor], flips: bool) -> Predictor:
    return Ensemble(members, flips) if flips or len(members) > 1 else members[0]


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def class_indices(logits: Tensor) -> np.ndarray:
    _require(logits.sum().isfinite())
    return logits.max(dim=0).indices.to(torch.uint8).cpu().numpy()


def _require(finite: Tensor) -> None:
    if not finite:
        raise DivergedError("the model's output is not finite")
