"""The loss of a batch. Ignored pixels add nothing to it, and get no gradient."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cryobench.core.labels import IGNORED, class_pixels
from cryobench.inference.devices import Arithmetic


class Loss:
    """Cross-entropy with optional class weights, plus `dice` times the soft Dice loss.

    It reads nothing back from the device.
    """

    def __init__(self, arithmetic: Arithmetic, dice: float, class_weights: Sequence[float]) -> None:
        self._put, self._dice, self._weights = arithmetic.put, dice, class_weights

    def __call__(self, logits: Tensor, labels: np.ndarray) -> Tensor:
        truth, weights = self._put(labels).long(), None
        total = float(np.count_nonzero(labels != IGNORED))
        if self._weights:
            weights = self._put(torch.tensor(self._weights, dtype=logits.dtype))
            total = float(np.dot(self._weights, class_pixels(labels, len(self._weights))))
        # A plain mean would be NaN for a batch in which no pixel has a label.
        summed = F.cross_entropy(logits, truth, weights, ignore_index=IGNORED, reduction="sum")
        loss = summed / (total or 1)
        return loss + self._dice * dice_loss(logits, truth) if self._dice else loss


def dice_loss(logits: Tensor, truth: Tensor) -> Tensor:
    """One less the Dice score of the whole batch, as a mean over the classes labelled in it."""
    classes = torch.arange(logits.shape[1], device=logits.device)[:, None, None]
    is_class, over = truth[:, None] == classes, (0, 2, 3)
    predicted = logits.softmax(dim=1) * (truth != IGNORED)[:, None]
    labelled = is_class.sum(over)
    scores = 2 * (predicted * is_class).sum(over) / (predicted.sum(over) + labelled).clamp(min=1)
    return ((1 - scores) * (labelled > 0)).sum() / (labelled > 0).sum().clamp(min=1)
