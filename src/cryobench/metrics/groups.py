"""Which models can be told apart, once every comparison is allowed for."""

from collections.abc import Iterable, Sequence
from string import ascii_letters

import numpy as np


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's correction, which bounds the chance of any false difference in the family."""
    order = np.argsort(p_values, kind="stable")
    scaled = np.take(p_values, order) * np.arange(len(order), 0, -1)
    corrected = np.empty(len(order))
    corrected[order] = np.minimum(np.maximum.accumulate(scaled), 1)
    return corrected.tolist()


def letters(ranked: Sequence[str], apart: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Two models share a letter exactly when they are not `apart`."""
    groups = {frozenset(ranked)}
    for pair in apart:
        split = {
            part
            for group in groups
            for part in ([group - {name} for name in pair] if group >= set(pair) else [group])
        }
        groups = {group for group in split if not any(group < larger for larger in split)}
    ordered = sorted(groups, key=lambda group: sorted(map(ranked.index, group)))

    def mark(index: int) -> str:
        turn, letter = divmod(index, len(ascii_letters))
        return f"{ascii_letters[letter]}{turn or ''}"

    return {
        name: "".join(mark(index) for index, group in enumerate(ordered) if name in group)
        for name in ranked
    }
