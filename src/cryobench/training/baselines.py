"""Fit the forest and the threshold: in one go, on a sample of the labelled pixels."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations, product
from typing import NamedTuple, cast

import numpy as np
import torch

from cryobench.core.bands import band_kind
from cryobench.core.errors import DataError
from cryobench.core.labels import NO_DATA, Pixels
from cryobench.core.tiling import Box, window_offsets
from cryobench.datasets.manifest import Tile
from cryobench.datasets.patches import Patches
from cryobench.inference.windows import Predictor
from cryobench.models.heads.baselines import DEPTH, LEAST_CHANCE, Forest, Threshold
from cryobench.models.spec import TrainingSpec
from cryobench.training import shares
from cryobench.training.checkpoint import Checkpoint
from cryobench.training.records import Cuts, History
from cryobench.training.sampler import CORRECTED_CROPS, some_tiles
from cryobench.training.trainer import Learner

PIXELS_SAMPLED = 60_000
SMALLEST_LEAF, MOST_REPEATS = 5, 50
# The trees learn from equal classes. Their true shares, to this power, suit mIoU best.
PRIOR_POWER = 0.5
# Where a cut may lie, for each class: while the indices are compared, and then for the best one.
ROUGH_PLACES, FINE_PLACES = 128, 1024


class Sample(NamedTuple):
    """About as many pixels of each class, as (pixels, features). `shares` are the true ones."""

    features: np.ndarray
    labels: np.ndarray
    shares: np.ndarray


class PixelLearner(Learner):
    """It takes seconds, so it keeps no checkpoint. Its whole fit counts as one step."""

    def __init__(
        self,
        predictor: Predictor,
        spec: TrainingSpec,
        patches: Patches,
        tiles: Sequence[Tile],
        validation: Patches,
    ) -> None:
        super().__init__(predictor, spec, validation)
        self._patches, self._tiles = patches, tiles
        self._rng = np.random.default_rng(spec.optimisation.seed)

    @torch.no_grad()
    def fit(
        self,
        checkpoint: Checkpoint,
        description: str,
        pause: int | None = None,
        watch: Callable[[History], None] = lambda _: None,
    ) -> None:
        started = time.monotonic()
        self.model.eval()
        self._learn()
        self._keep_weights()
        if self.spec.data.val:
            self.history.validations.append(self._scored(epoch=1))
        self.history.steps, self.history.seconds = 1, time.monotonic() - started

    def _learn(self) -> None:
        raise NotImplementedError

    def _some_tiles(self) -> Sequence[Tile]:
        if self.spec.data.is_chosen:
            return self._tiles
        some = some_tiles(self._tiles, self._rng)
        return some + [tile for tile in self._tiles if tile.corrections and tile not in some]

    def _windows(
        self, tile: Pixels, wanted: np.ndarray
    ) -> Iterator[tuple[torch.Tensor, tuple[slice, slice], tuple[np.ndarray, ...]]]:
        """Whole windows, just as a map has them: each one's input, its part of the tile, and its
        own rows and columns of the wanted pixels that no earlier one had."""
        inputs, left = self.predictor.inputs, wanted.copy()
        rows, cols = map(window_offsets, wanted.shape, inputs.window)
        for corner in product(rows, cols):
            window = Box(*corner, *inputs.window).slices
            if len((places := left[window].nonzero())[0]):
                yield torch.from_numpy(inputs.batch([(tile, corner)]).image), window, places
                left[window] = False

    def _sample(self) -> Sample:
        rng, tiles = self._rng, self._some_tiles()
        pixels = np.sum([tile.class_pixels for tile in tiles], axis=0)
        chances = np.zeros(256)
        chances[: len(pixels)] = PIXELS_SAMPLED / len(pixels) / np.maximum(pixels, 1)
        features, labels, corrections = [], [], []
        for own, tile in zip(tiles, map(self._patches.read, tiles), strict=True):
            corrected = np.zeros(tile.labels.shape, bool)
            corrected.flat[list(own.corrections)] = True
            corrected &= tile.labels < NO_DATA
            wanted = corrected | (rng.random(tile.labels.shape) < chances[tile.labels])
            for image, window, places in self._windows(tile, wanted):
                features.append(self.model.encode(image)[0][0].numpy()[:, places[0], places[1]].T)
                labels.append(tile.labels[window][places])
                corrections.append(corrected[window][places])
        require_labels(labels)
        everywhere = np.sum([tile.class_pixels for tile in self._tiles], axis=0)
        # With chosen labels the forest scores itself, which repeats would flatter.
        taken = with_corrections_repeated(np.hstack(corrections) & (not self.spec.data.is_chosen))
        return Sample(
            np.vstack(features)[taken], np.hstack(labels)[taken], everywhere / everywhere.sum()
        )


def with_corrections_repeated(is_correction: np.ndarray) -> np.ndarray:
    """The rows to learn from. A few corrections would be lost among the rest."""
    times = np.clip(CORRECTED_CROPS / max(is_correction.mean(), 1e-9), 1, MOST_REPEATS)
    return np.repeat(np.arange(len(is_correction)), np.where(is_correction, int(times), 1))


def require_labels(found: Sequence[np.ndarray]) -> None:
    if not found:
        raise DataError("no labelled pixel is left to learn from. Lower split.gap")


class ForestLearner(PixelLearner):
    """scikit-learn grows the trees. They are copied into tensors, so no pickle is stored."""

    def _learn(self) -> None:
        from sklearn.ensemble import RandomForestClassifier

        head, sample = cast(Forest, self.model.head), self._sample()
        grown = RandomForestClassifier(
            len(head.features),
            max_depth=DEPTH,
            min_samples_leaf=min(SMALLEST_LEAF, max(len(sample.labels) // 100, 1)),
            max_samples=min(len(sample.labels), PIXELS_SAMPLED // 2),
            random_state=self.spec.optimisation.seed,
            oob_score=self.spec.data.is_chosen,
            n_jobs=torch.get_num_threads(),
        ).fit(sample.features, sample.labels)
        for number, tree in enumerate(estimator.tree_ for estimator in grown.estimators_):
            # A leaf is its own child on both sides, down to the full depth.
            children = np.stack([tree.children_left, tree.children_right], 1)
            children = np.where(children < 0, np.arange(len(children))[:, None], children)
            levels = [np.zeros(1, int)]
            for _ in range(DEPTH):
                levels.append(children[levels[-1]].ravel())
            inner, leaves = np.hstack([0, *levels[:-1]]), levels[-1]
            head.features[number] = torch.tensor(tree.feature[inner].clip(0))
            head.thresholds[number] = torch.tensor(_rounded_down(tree.threshold[inner]))
            votes = torch.tensor(tree.value[leaves, 0], dtype=torch.float32)
            head.votes[number][:, grown.classes_.tolist()] = votes
        # A class with few labels is short of its part of the sample.
        sampled = np.bincount(sample.labels, minlength=len(sample.shares)).clip(1)
        if not self.spec.data.is_chosen:
            head.prior.copy_(torch.tensor(sample.shares**PRIOR_POWER * sampled.sum() / sampled))
            return
        head.prior.fill_(1)
        if len(grown.classes_) > 1:
            prior = np.log(sampled[grown.classes_] / len(sample.labels))
            unseen = np.log(grown.oob_decision_function_ + LEAST_CHANCE) - prior
            own = grown.classes_.searchsorted(sample.labels)

            def estimate(ground: np.ndarray) -> np.ndarray:
                by_class = np.ones(len(own), bool)
                return shares.from_held_out(unseen.T[None], own, by_class, ground[None])[1]

            of_labels = np.bincount(sample.labels, minlength=len(sample.shares))
            self._match_shares(self._patches, self._tiles, of_labels, estimate)


def _rounded_down(values: np.ndarray) -> np.ndarray:
    """To float32, so that no feature changes sides."""
    nearest = values.astype(np.float32)
    return np.where(nearest > values, np.nextafter(nearest, np.float32(-np.inf)), nearest)


class ThresholdLearner(PixelLearner):
    """Tries every band and normalised difference, and keeps the cuts with the best mIoU."""

    def _learn(self) -> None:
        head, inputs = cast(Threshold, self.model.head), self.predictor.inputs
        sample = self._sample()
        head.mean.copy_(inputs.mean.flatten())
        head.std.copy_(inputs.std.flatten())
        features, labels = torch.from_numpy(sample.features), sample.labels
        weights = sample.shares / np.bincount(labels, minlength=len(sample.shares)).clip(1)

        def cut(bands: tuple[int, int], places: int) -> tuple[float, list[float], list[int]]:
            head.bands.copy_(torch.tensor(bands))
            step = head.precision().item()
            values = (head.index(features).double().numpy() / step).round() * step
            return best_cuts(values, labels, weights, places)

        bands = max(self._candidates(), key=lambda own: cut(own, ROUGH_PLACES)[0])
        _, cuts, classes = cut(bands, FINE_PLACES)
        head.cuts.copy_(torch.tensor(cuts + [np.finfo("f4").max] * (len(head.cuts) - len(cuts))))
        intervals = head.intervals(features).numpy()
        for interval, given in enumerate(classes):
            found = np.bincount(labels[intervals == interval], minlength=len(weights)) * weights
            head.logits[interval] = torch.tensor(np.log(_chances(found, given)))
        channels = self.spec.model.encoder.channels
        sources = [channels[band].index or 0 for band in dict.fromkeys(bands)]
        self.cuts = Cuts(bands=sources, cuts=cuts, classes=classes)

    def _candidates(self) -> Iterator[tuple[int, int]]:
        """Lone bands first, so that they win a tie. A difference needs like, positive bands."""
        channels, means = self.spec.model.encoder.channels, self.predictor.inputs.mean.flatten()
        kinds = {at: band_kind(c.name) for at, c in enumerate(channels) if c.index is not None}
        yield from ((band, band) for band in kinds)
        for first, second in combinations(kinds, 2):
            if kinds[first] == kinds[second] != "terrain" and min(means[[first, second]]) > 0:
                yield first, second


def best_cuts(
    values: np.ndarray, labels: np.ndarray, weights: np.ndarray, places: int
) -> tuple[float, list[float], list[int]]:
    """The sum of the classes' IoU, the cuts, and the class of each interval from low to high.

    The classes lie in the order of their medians, or its reverse. A class's IoU depends only on
    the ends of its own interval, so dynamic programming finds the best among `places` quantiles.
    """
    own = {int(index): values[labels == index] for index in np.unique(labels)}
    levels = np.linspace(0, 1, max(2 * places // len(own), 2))
    tops = np.unique([np.quantile(found, levels, method="lower") for found in own.values()])
    below = {
        index: weights[index] * np.r_[0, np.searchsorted(np.sort(found), tops, "right")]
        for index, found in own.items()
    }
    everything = sum(below.values())
    is_forward = np.triu(np.ones((len(tops) + 1,) * 2, bool))

    def best_in(order: list[int]) -> tuple[float, list[int], list[int]]:
        total, starts = np.r_[0, np.full(len(tops), -np.inf)], []
        for index in order:
            right, wrong = (c - c[:, None] for c in (below[index], everything - below[index]))
            iou = np.where(is_forward, right / (below[index][-1] + wrong.clip(0)), -np.inf)
            starts.append((total[:, None] + iou).argmax(axis=0))
            total = (total[:, None] + iou).max(axis=0)
        ends = [len(tops)]
        for start in reversed(starts):
            ends.insert(0, int(start[ends[0]]))
        used = [at for at in range(len(order)) if ends[at] < ends[at + 1]]
        return total[-1], [ends[at + 1] for at in used[:-1]], [order[at] for at in used]

    rising = sorted(own, key=lambda index: np.median(own[index]))
    score, ends, classes = max(map(best_in, (rising, rising[::-1])), key=lambda found: found[0])
    lows = (tops[end - 1] for end in ends)
    return score, [_plainest_between(low, values[values > low].min()) for low in lows], classes


def _plainest_between(low: float, high: float) -> float:
    """The number with the fewest digits in the middle half of the gap."""
    middle, gap = float(low + high) / 2, float(high - low)
    fewest = -math.ceil(math.log10(max(abs(middle), gap))) - 1
    rounded = (round(middle, digits) + 0.0 for digits in range(fewest, fewest + 20))
    return next(number for number in rounded if abs(number - middle) <= gap / 4)


def _chances(found: np.ndarray, given: int) -> np.ndarray:
    """The classes' shares in an interval. The best cut for a rare class may give it an interval in
    which it is outnumbered, and it is then raised until it just leads."""
    chances = found / found.sum() + 1e-4
    chances[given] = max(chances[given], 1.01 * np.delete(chances, given).max())
    return chances / chances.sum()
