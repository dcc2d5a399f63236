"""The classes' shares of the ground, where the labels were chosen and so do not tell them.

Logits are (classes, pixels) here, which is the quick way round for few classes.
"""

import numpy as np
from scipy import optimize, special

GROUND_PIXELS, ROUNDS = 16_000, 100
# It makes the likeliest class of a pixel change smoothly with the offsets.
SHARPNESS = 8
WEAKEST, STRONGEST = 0.05, 20
# As in Platt's scaling, this many labels of a class are taken to be wrong, or a few easy ones
# would make the model certain.
WRONG_LABELS = 0.2
# The deviation of the prior of each class's offset, in logits.
OFFSET_DEVIATION = 3
EASING_STEPS, CLEARLY_FEWER = 16, 0.8


def from_held_out(
    logits: np.ndarray, labels: np.ndarray, is_by_class: np.ndarray, ground: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The factors by which some models' logits add up to calibrated ones, and the shares. They are
    the likeliest, given each model's logits at held-out labels and on unlabelled `ground`. Both
    have the models along a first axis, and include no prior.

    A label that was picked by its class is a draw from that class, so its likelihood is the
    class's probability there over the class's share. A correction is picked by its place, and its
    likelihood is the probability alone.
    """
    (models, classes, _), numbers = logits.shape, np.bincount(labels)
    doubt, prior = WRONG_LABELS / (numbers[labels] + 2), np.log(numbers / len(labels))
    wanted = np.where(np.arange(classes)[:, None] == labels, 1 - doubt, doubt / (classes - 1))
    by_class = wanted[:, is_by_class].sum(axis=1)

    def added(own: np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.tensordot(values[:models], own, 1) + values[models:, None]

    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        logs = special.log_softmax(added(logits, values), axis=0)
        chances = special.softmax(added(ground, values), axis=0)
        shares, moved = chances.mean(axis=1) + 1e-9, (values[models:] - prior) / OFFSET_DEVIATION
        errors, pull = np.exp(logs) - wanted, by_class / shares
        of_ground = chances * (pull[:, None] - pull @ chances) / chances.shape[1]
        of_factors = np.tensordot(logits, errors) + np.tensordot(ground, of_ground)
        of_offsets = errors.sum(axis=1) + of_ground.sum(axis=1) + moved / OFFSET_DEVIATION
        value = by_class @ np.log(shares) - (wanted * logs).sum() + moved @ moved / 2
        return value, np.r_[of_factors, of_offsets]

    bounds = [(WEAKEST, STRONGEST)] * models + [(None, None)] * classes
    found = optimize.minimize(loss, np.r_[[1 / models] * models, prior], jac=True, bounds=bounds).x
    return found[:models], special.softmax(added(ground, found), axis=0).mean(axis=1)


def from_ground_alone(logits: np.ndarray) -> np.ndarray:
    """By the EM of Saerens et al. (2002), from logits that do not include a prior."""
    chances, shares = special.softmax(logits.astype(float), axis=0), np.ones(len(logits))
    for _ in range(ROUNDS):
        # One pixel more of each class, so that none dwindles to nothing.
        pixels = shares * (chances @ (1 / (shares @ chances))) + 1
        shares = pixels / pixels.sum()
    return shares


def offsets_for(logits: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """What to add to the logits for each class to be mapped over its share. The likeliest class
    alone would lose a rare one wherever it is in doubt."""
    offsets, sharp = np.zeros(len(shares)), SHARPNESS * logits.astype(float)

    def misfit(own: np.ndarray) -> tuple[float, np.ndarray]:
        moved = sharp + own[:, None]
        totals = special.logsumexp(moved, axis=0)
        return totals.mean() - shares @ own, np.exp(moved - totals).mean(axis=1) - shares

    found = optimize.minimize(misfit, offsets, jac=True, method="L-BFGS-B", tol=1e-10).x
    return found / SHARPNESS


def eased(logits: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """As much of the offsets as leaves clearly fewer pixels near a border between classes.

    People click well inside a lake, which makes its share seem too small. If the classes lie
    apart, the gap between them is a better guide.
    """
    parts = np.linspace(1 + 1 / EASING_STEPS, 0, EASING_STEPS + 2)
    mapped = (logits + parts[:, None, None] * offsets[:, None]).argmax(axis=1)
    near = (mapped[2:] != mapped[:-2]).mean(axis=1) + 1e-3
    near[0] *= CLEARLY_FEWER
    return offsets * parts[1 + near.argmin()]
