"""Whether a model is right as often as it says, and the temperature that makes it so."""

import numpy as np
from scipy import optimize, special

BINS = 15
# With no error on validation, the best temperature would be zero.
COLDEST, HOTTEST = 0.25, 20.0


def fit_temperature(logits: np.ndarray, truth: np.ndarray) -> float:
    """The divisor of the logits, as (pixels, classes), that makes the labels likeliest."""
    true = logits[np.arange(len(truth)), truth]

    def loss(inverse: float) -> float:
        return float(np.mean(special.logsumexp(inverse * logits, axis=1) - inverse * true))

    bounds = 1 / HOTTEST, 1 / COLDEST
    found = optimize.minimize_scalar(loss, bounds=bounds, options={"xatol": 1e-4})
    return float(f"{1 / found.x:.3g}")


def calibration_error(logits: np.ndarray, truth: np.ndarray, temperature: float = 1.0) -> float:
    """The mean gap between confidence and accuracy, in percentage points, over bins of equal
    width in the confidence of the likeliest class."""
    confidence = special.softmax(logits / temperature, axis=1).max(axis=1)
    bins = np.minimum((confidence * BINS).astype(int), BINS - 1)
    gaps = np.bincount(bins, confidence - (logits.argmax(axis=1) == truth))
    return float(100 * np.abs(gaps).sum() / len(truth))
