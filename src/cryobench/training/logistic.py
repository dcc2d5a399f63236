"""Fit a logistic regression to frozen features, from labels as few as they are, and score it on
each place in turn."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple, Self, cast

import numpy as np
import torch
from affine import Affine
from scipy import ndimage, optimize, special
from scipy.cluster.hierarchy import fclusterdata
from torch import Tensor
from torch.nn import functional as F

from cryobench.core.labels import NO_DATA
from cryobench.core.progress import progress_bar
from cryobench.datasets.manifest import SampleRecord, Tile
from cryobench.metrics.confusion import scores
from cryobench.models.heads.baselines import Logistic
from cryobench.training import shares
from cryobench.training.baselines import PixelLearner, require_labels, with_corrections_repeated
from cryobench.training.records import AtPoints, Validation

# The variance of the prior of each standardised feature's weight: scikit-learn's C.
PRIOR_VARIANCE, LOCAL_VARIANCE = 0.004, 0.03
MOST_LABELS, GROUND_IN_A_FOLD = 4000, 4000
FOLDS, INNER_FOLDS = 5, 3
# The curve is drawn with the labels cut into this many parts, of which two are tried.
PARTS = (4, 2, 1)
ABSENT = -30.0
# In pixels. Nearer labels share features, so a model that had met one would know the other, and
# would seem sure enough to map only the lakes that were clicked on.
CLUSTER_WIDTH = 48


class Labels(NamedTuple):
    """Some labelled pixels. A `piece` is one point, line or polygon, a `cluster` is some pieces
    that lie close together, and a `place` is a group."""

    features: np.ndarray
    classes: np.ndarray
    piece: np.ndarray
    cluster: np.ndarray
    place: np.ndarray
    is_correction: np.ndarray

    def only(self, wanted: np.ndarray) -> Self:
        return type(self)(*(values[wanted] for values in self))

    def dealt(self, units: np.ndarray, hands: int) -> np.ndarray:
        """The hand of each pixel, when whole units are dealt out by class, the rarest first."""
        rarity = np.bincount(self.classes)[self.classes]
        order = units[np.lexsort([self.classes, rarity])]
        known, first = np.unique(order, return_index=True)
        return np.argsort(np.argsort(first))[np.searchsorted(known, units)] % hands


class Linear(NamedTuple):
    """Logits as (classes, pixels), from features as (pixels, features)."""

    weight: np.ndarray
    bias: np.ndarray

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return (features @ self.weight + self.bias).T


def regression(
    features: np.ndarray, labels: np.ndarray, prior: np.ndarray, variance: float
) -> Linear:
    """The likeliest weights under their prior. `prior` is added to its logits, and is not in it."""
    wanted = np.eye(len(prior), dtype=np.float32)[labels]

    def model(values: np.ndarray) -> Linear:
        rows = values.reshape(-1, len(prior)).astype(np.float32)
        return Linear(rows[1:], rows[0])

    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        own = model(values)
        logs = special.log_softmax(own(features).T + prior, axis=1)
        errors, pull = np.exp(logs, dtype=np.float32) - wanted, own.weight / variance
        slope = np.vstack([errors.sum(axis=0), features.T @ errors + pull])
        return (own.weight * pull).sum() / 2 - (wanted * logs).sum(), slope.ravel().astype(float)

    start = np.zeros((features.shape[1] + 1) * len(prior))
    return model(optimize.minimize(loss, start, jac=True, method="L-BFGS-B", tol=1e-6).x)


def _regressions(labels: Labels, prior: np.ndarray, local: int) -> list[Linear]:
    """One of all the features, and one of the first `local` alone. Where the bands tell the class,
    the encoder's many features would drown them."""
    few = regression(labels.features[:, :local], labels.classes, prior, LOCAL_VARIANCE)
    padded = np.pad(few.weight, [(0, labels.features.shape[1] - local), (0, 0)])
    whole = regression(labels.features, labels.classes, prior, PRIOR_VARIANCE)
    return [whole, Linear(padded, few.bias)]


def fitted(
    labels: Labels, ground: np.ndarray, classes: int, local: int, known: np.ndarray | None = None
) -> Linear:
    """A model that maps each class over its share of `ground`, estimated unless it is `known`."""
    present, own, numbers = np.unique(labels.classes, return_inverse=True, return_counts=True)
    whole = Linear(np.zeros((ground.shape[1], classes), np.float32), np.full(classes, ABSENT))
    if len(present) == 1:
        whole.bias[present] = 0
        return whole
    labels, prior = labels._replace(classes=own), np.log(numbers / numbers.sum())
    factors, wanted = _calibration(labels, ground, prior, local)
    if known is not None:
        wanted = known[present] / known[present].sum()
    taught = labels.only(with_corrections_repeated(labels.is_correction))
    parts = zip(*_regressions(taught, prior, local), strict=True)
    both = Linear(*(np.tensordot(factors, part, 1).astype(np.float32) for part in parts))
    whole.weight[:, present] = both.weight
    whole.bias[present] = both.bias
    offsets = shares.offsets_for(logits := both(ground), wanted)
    if known is not None:
        whole.bias[present] += offsets
    # A class in one cluster has no held-out label, and its share would come out as nothing.
    elif all(np.ptp(labels.cluster[own == index]) for index in range(len(present))):
        whole.bias[present] += shares.eased(logits, offsets)
    return whole


def _calibration(
    labels: Labels, ground: np.ndarray, prior: np.ndarray, local: int
) -> tuple[np.ndarray, np.ndarray]:
    """How far to trust each regression, and the classes' shares."""
    hand, held, on_ground = labels.dealt(labels.cluster, INNER_FOLDS), [], []
    for fold in np.unique(hand):
        # A class's only cluster cannot be held out.
        rest = labels.only((hand != fold) | ~np.isin(labels.classes, labels.classes[hand != fold]))
        models = _regressions(rest, prior, local)
        held.append([model(labels.features[hand == fold]) for model in models])
        on_ground.append([model(ground[fold::INNER_FOLDS]) for model in models])
    order = np.argsort(hand, kind="stable")
    truth, is_by_class = labels.classes[order], ~labels.is_correction[order]
    return shares.from_held_out(np.dstack(held), truth, is_by_class, np.dstack(on_ground))


def curve(labels: Labels, ground: np.ndarray, classes: int, local: int) -> Iterator[AtPoints]:
    """How it does at the labels of each place, when it learns from ever more of the others'.

    Corrections lie where a model erred or doubted, so they are learnt from and never scored. Nor is
    a class that no other place has.
    """
    fold = labels.dealt(labels.place, FOLDS)
    weights = ~labels.is_correction / np.bincount(labels.piece)[labels.piece]
    for parts in PARTS:
        counts, sizes, tried = np.zeros((classes, classes)), [], min(parts, 2)
        for is_held in (fold == own for own in np.unique(fold)):
            rest = labels.only(~is_held)
            scored = is_held & np.isin(labels.classes, rest.classes) & ~labels.is_correction
            if len(np.unique(rest.classes)) < 2 or not scored.any():
                continue
            for hand in range(tried):
                some = rest.only(rest.dealt(rest.piece, parts) == hand)
                mapped = fitted(some, ground, classes, local)(labels.features[scored]).argmax(
                    axis=0
                )
                np.add.at(counts, (labels.classes[scored], mapped), weights[scored] / tried)
                sizes.append(len(np.unique(some.piece)))
        if sizes:
            yield AtPoints(labels=float(np.mean(sizes)), counts=counts.round(6).tolist())


def _clusters(points: np.ndarray, width: float) -> np.ndarray:
    if len(points) == 1:
        return np.zeros(1, int)
    return fclusterdata(points, width, "distance", method="complete")


class LogisticLearner(PixelLearner):
    """With no validation split, it stands in for one by its cross-validation."""

    def _learn(self) -> None:
        head, rng = cast(Logistic, self.model.head), self._rng
        is_chosen, classes = self.spec.data.is_chosen, len(head.bias)
        tiles = self._some_tiles()
        labels, ground = self._with_features(tiles, self._picked(tiles))
        mean, deviation = ground.mean(axis=0), ground.std(axis=0)
        deviation[deviation <= 1e-5 * (1 + np.abs(mean))] = np.inf
        ground = rng.permutation((ground - mean) / deviation)
        labels = labels._replace(features=(labels.features - mean) / deviation)
        known = None if is_chosen else np.sum([tile.class_pixels for tile in tiles], axis=0)
        model = fitted(labels, ground, classes, head.widths[0], known)
        weight = model.weight / deviation[:, None]
        head.weight.copy_(torch.tensor(weight))
        head.bias.copy_(torch.tensor(model.bias - mean @ weight))
        if is_chosen and not self.spec.data.val:
            self.curve = tuple(curve(labels, ground[:GROUND_IN_A_FOLD], classes, head.widths[0]))
            found = np.rint(self.curve[-1].counts if self.curve else np.zeros((classes, classes)))
            own = Validation(epoch=1, miou=scores(found).miou, counts=found.astype(int).tolist())
            self.history.validations.append(own)

    def _picked(self, tiles: Sequence[Tile]) -> np.ndarray:
        """Rows of tile, flat index, class, piece and whether that is a correction, and its first
        pixel. It gives the root of its pixels, since neighbours teach much the same."""
        found: list[np.ndarray] = []
        for number, tile in enumerate(tiles):
            labels = self._patches.read(tile).labels
            for index in np.flatnonzero(tile.class_pixels):
                pieces = ndimage.label(labels == index, np.ones((3, 3)))[0]
                corrected = pieces.flat[list(tile.corrections)]
                for piece, at in ndimage.value_indices(pieces.ravel(), ignore_value=0).items():
                    own = self._rng.choice(at[0], round(len(at[0]) ** 0.5), replace=False)
                    row = number, own, index, len(found), piece in corrected, at[0][0]
                    found.append(np.stack(np.broadcast_arrays(*row), axis=1))
        require_labels(found)
        rows = self._rng.permutation(np.vstack(found))
        # A class that only later files have was picked as a class, like those of the first.
        rows[:, 4] *= np.isin(rows[:, 2], rows[rows[:, 4] == 0, 2])
        # Each class keeps its corrections first.
        rows = rows[np.argsort(-rows[:, 4], kind="stable")]
        most = MOST_LABELS // len(present := np.unique(rows[:, 2]))
        return np.vstack([rows[rows[:, 2] == own][:most] for own in present])

    def _with_features(self, tiles: Sequence[Tile], rows: np.ndarray) -> tuple[Labels, np.ndarray]:
        """And the features of pixels at random."""
        used = np.unique(rows[:, 0])
        chance = shares.GROUND_PIXELS / sum(tiles[number].box.area for number in used)
        features: dict[int, np.ndarray] = {}
        ground = []
        with progress_bar("features", len(used)) as advance:
            for number in used:
                pixels = self._patches.read(tiles[number])
                shape, own = pixels.labels.shape, np.flatnonzero(rows[:, 0] == number)
                row_at = np.full(shape, -1)
                row_at.flat[rows[own, 1]] = own
                is_drawn = self._rng.random(shape, np.float32) < chance
                is_drawn &= pixels.labels != NO_DATA
                for image, window, places in self._windows(pixels, is_drawn | (row_at >= 0)):
                    found = self._at(image, places)
                    features.update(zip(row_at[window][places], found, strict=True))
                    ground.append(found[is_drawn[window][places]])
                advance(1)
        place = np.unique([tile.group for tile in tiles], return_inverse=True)[1][rows[:, 0]]
        stacked = np.stack([features[at] for at in range(len(rows))])
        _, first, piece = np.unique(rows[:, 3], return_index=True, return_inverse=True)
        corners = [self._on_ground(tiles[number], at) for number, at in rows[first][:, [0, 5]]]
        where = np.column_stack([2 * CLUSTER_WIDTH * place[first], corners])
        cluster = _clusters(where, CLUSTER_WIDTH)[piece]
        # One point on several dates is one label.
        piece = _clusters(np.column_stack([2 * rows[first, 2], where]), 1.5)[piece]
        return Labels(stacked, rows[:, 2], piece, cluster, place, rows[:, 4] > 0), np.vstack(ground)

    def _on_ground(self, tile: Tile, index: int) -> tuple[float, float]:
        """Where a pixel lies, counted in pixels from its map's origin."""
        row, col = np.add(divmod(index, tile.box.width), tile.box[:2])
        place = self._sources[tile.sample].place
        to_map = Affine(*place.transform) if place else Affine.identity()
        return Affine.scale(abs(to_map.determinant) ** -0.5) @ to_map @ (col, row)

    @cached_property
    def _sources(self) -> dict[str, SampleRecord]:
        return self._patches.manifest.sources_of("train")

    def _at(self, image: Tensor, places: Sequence[np.ndarray]) -> np.ndarray:
        """The features of a window at these rows and columns, as the head enlarges them."""
        with self.arithmetic.autocast():
            maps: Sequence[Tensor] = self.model.encode(image)
        centres = (np.stack(places, axis=1) + 0.5) / tuple(image.shape[-2:]) * 2 - 1
        grid = torch.tensor(centres, dtype=torch.float32).flip(1)[None, None]
        sampled = (
            F.grid_sample(own, grid, padding_mode="border", align_corners=False)[0, :, 0]
            for own in cast(Logistic, self.model.head).features(maps, image)
        )
        return torch.cat(list(sampled)).T.numpy()
