"""How the stages deal with failure."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from cryobench.core.errors import DamagedError, DataError, SettingsError, StoreError, reason_for
from cryobench.core.progress import log
from cryobench.experiment.ledger import Ledger
from cryobench.storage import Store
from cryobench.storage.store import Step, clear_failure, record_failure


def stop_unless(keep_going: bool, problems: Sequence[str]) -> None:
    if problems and not keep_going:
        raise DataError("\n".join(problems))
    for problem in problems:
        log.error("%s", problem)


def not_ingested(ledger: Ledger, dataset: str) -> str:
    failure = ledger.ingested(dataset).failure
    return failure or f"{dataset} is not ingested yet. Run `cryobench ingest`, or `cryobench run`"


def strikes_all(error: Exception, keep_going: bool) -> bool:
    """Two faults would strike all the rest of the work as well: a store that fails, and bad
    settings (an absent device). With `keep_going`, those and a damaged file are only recorded."""
    is_outage = isinstance(error, StoreError) and not (
        keep_going and isinstance(error, DamagedError)
    )
    return is_outage or (isinstance(error, SettingsError) and not keep_going)


@contextmanager
def isolated(store: Store, step: Step, key: str, label: object, keep_going: bool) -> Iterator[None]:
    """Record what goes wrong in one piece of work and let the rest go on, unless it strikes all."""
    clear_failure(store, step, key)
    try:
        yield
    except Exception as error:
        if strikes_all(error, keep_going):
            raise
        record_failure(store, step, key, error)
        log.error("%s: %s", label, reason_for(error))
