"""A paired bootstrap over test scenes: every model is scored on the same resampled scenes."""

from collections.abc import Sequence

import numpy as np

VALUES_AT_ONCE = 2**22


def by_group(rows: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """The scenes' rows, added up within each group. Groups come in the order of their numbers."""
    order = np.argsort(groups, kind="stable")
    return np.add.reduceat(rows[order], np.unique(groups[order], return_index=True)[1])


def miou_draws(
    counts: Sequence[np.ndarray], draws: int, seed: int, skip_absent: bool = False
) -> np.ndarray:
    """A row for each model and a column for each draw. `counts` are each model's confusion
    matrices, one for each scene, on the same scenes in the same order."""
    scenes, classes, _ = counts[0].shape
    hits = np.hstack([matrix.diagonal(axis1=1, axis2=2) for matrix in counts], dtype=float)
    unions = np.hstack([matrix.sum(axis=1) + matrix.sum(axis=2) for matrix in counts]) - hits
    labelled = counts[0].sum(axis=2).astype(float)

    rng, result = np.random.default_rng(seed), []
    # Of the scenes alone, so that another model in the grid never changes a draw.
    at_once = max(1, VALUES_AT_ONCE // max(scenes, 4096))
    for start in range(0, draws, at_once):
        picks = rng.integers(scenes, size=(min(at_once, draws - start), scenes))
        picks += scenes * np.arange(len(picks))[:, None]
        # With how often each scene was drawn, all models' pooled counts are one product. It is
        # exact, since float64 holds whole numbers up to 9e15.
        times = np.bincount(picks.ravel(), minlength=picks.size).reshape(picks.shape).astype(float)
        iou = 100 * (times @ hits) / np.maximum(times @ unions, 1)
        counted = np.count_nonzero(times @ labelled, axis=1)[:, None] if skip_absent else classes
        result.append(iou.reshape(len(times), -1, classes).sum(axis=2) / counted)
    return np.vstack(result).T
