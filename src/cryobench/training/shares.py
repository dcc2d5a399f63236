"""The classes' shares of the ground, where the labels were chosen and so do not tell them.

Logits are (classes, pixels) here, which is the quick way round for few classes.
"""

import numpy as np
from scipy import optimize, special

GROUND_PIXELS, ROUNDS = 16_000, 100
# It makes the likeliest class of a pixel change smoothly with the offsets.
SHARPNESS = 8
WEAKEST, STRONGEST = 0.2, 20


def strength(logits: np.ndarray, labels: np.ndarray, prior: np.ndarray) -> float:
    """The factor that calibrates logits of held-out labels, which `prior` is added to afterwards.

    As in Platt's scaling, no label is taken as quite certain, or a few easy ones would make the
    model so.
    """
    classes = len(logits)
    doubt = 1 / (np.bincount(labels, minlength=classes)[labels] + 2)
    wanted = np.where(np.arange(classes)[:, None] == labels, 1 - doubt, doubt / (classes - 1))

    def loss(factor: float) -> float:
        return -(wanted * special.log_softmax(factor * logits + prior[:, None], axis=0)).sum()

    return float(optimize.minimize_scalar(loss, bounds=(WEAKEST, STRONGEST)).x)


def estimated(logits: np.ndarray, of_labels: np.ndarray, chosen: float = 1) -> np.ndarray:
    """From a model's logits on unlabelled ground, by the EM of Saerens et al. (2002).

    It learnt the classes in the shares `of_labels`. Only the part `chosen` of the labels was picked
    by class: a correction is picked by its place, and biases no share.
    """
    chances, shares = special.softmax(logits.astype(float), axis=0), of_labels
    for _ in range(ROUNDS):
        weights = (shares / of_labels) ** chosen
        # One pixel more of each class, so that none dwindles to nothing.
        pixels = weights * (chances @ (1 / (weights @ chances))) + 1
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
