"""The learning rate through a training."""

import math

from cryobench.config.training import Decay

DECAY_AT_TENTHS = (6, 9)
DECAY = 0.1


def learning_rate(
    highest: float, step: int, total: int, warmup: float = 0.0, decay: Decay = "stepped"
) -> float:
    """The rate of the 0-based `step`. `warmup` is the share of the steps over which it rises."""
    rising = int(warmup * total)
    if step < rising:
        return highest * (step + 1) / (rising + 1)
    if decay == "cosine":
        return highest * (1 + math.cos(math.pi * (step - rising) / (total - rising))) / 2
    return highest * DECAY ** sum(step >= total * tenths // 10 for tenths in DECAY_AT_TENTHS)
