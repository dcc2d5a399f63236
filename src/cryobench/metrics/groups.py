"""The letters that show which models can be told apart."""

from collections.abc import Iterable, Sequence
from string import ascii_letters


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
