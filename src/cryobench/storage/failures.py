"""Failure records, so that aggregate can say why a cell has no score."""

import traceback
from typing import Literal

from cryobench.core.errors import reason_for
from cryobench.storage import Record, Store

Step = Literal["patch", "weights", "train", "evaluate", "measure"]


class Failure(Record):
    """Why one step of the work failed.

    It holds until the step is tried again, which the next run does.
    """

    reason: str
    traceback: str


def _name(step: Step, key: str) -> str:
    return f"failures/{step}-{key}.json"


def record_failure(store: Store, step: Step, key: str, error: BaseException) -> None:
    trace = "".join(traceback.format_exception(error))
    store.write(_name(step, key), Failure(reason=reason_for(error), traceback=trace))


def clear_failure(store: Store, step: Step, key: str) -> None:
    store.delete(_name(step, key))


def failure_reason(store: Store, step: Step, key: str) -> str | None:
    failure = store.read_unless_damaged(_name(step, key), Failure)
    return failure.reason if failure else None
