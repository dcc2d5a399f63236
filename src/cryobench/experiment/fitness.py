"""The one rule by which a model is not fit for use."""

from collections.abc import Sequence

from cryobench.experiment.results import Result


def unfit_reasons(results: Sequence[Result]) -> list[str]:
    """Why a cell's model should not be used, given its result under each seed that is meant.

    Empty if it is fit, or has no test score.
    """
    return [
        f"with seed {result.cell.seed}, " * (len(results) > 1)
        + f"it {result.failing} (test mIoU {result.scores.miou:.1f}, against {result.baseline:.1f})"
        for result in results
        if result.failing and result.scores
    ]
