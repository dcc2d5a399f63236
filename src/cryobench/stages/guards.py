"""How the stages deal with failure."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from cryobench.core.errors import DataError, SettingsError, StoreError, reason_for
from cryobench.core.progress import log
from cryobench.datasets.declaration import Split
from cryobench.datasets.patches import packs
from cryobench.experiment.ledger import Ledger
from cryobench.storage import Store
from cryobench.storage.failures import Step, clear_failure, record_failure


def stop_unless(keep_going: bool, problems: Sequence[str]) -> None:
    if problems and not keep_going:
        raise DataError("\n".join(problems))
    for problem in problems:
        log.error("%s", problem)


def not_ingested(ledger: Ledger, dataset: str) -> str:
    failure = ledger.ingested(dataset).failure
    return failure or f"{dataset} is not ingested yet. Run `cryobench ingest`, or `cryobench run`"


def with_patches(
    ledger: Ledger, datasets: Iterable[str], splits: Sequence[Split], keep_going: bool
) -> set[str]:
    """Those of the datasets whose patches are ready."""
    ready, problems = set(), []
    for name in dict.fromkeys(datasets):
        data = ledger.data(name)
        if data is None:
            problems.append(not_ingested(ledger, name))
        elif not all(pack.record(ledger.store) for pack in packs(data.manifest, splits)):
            problems.append(f"{name} is not patched yet. Run `cryobench patch`, or `cryobench run`")
        else:
            ready.add(name)
    stop_unless(keep_going, problems)
    return ready


def strikes_all(error: Exception, keep_going: bool) -> bool:
    """Two faults would strike all the rest of the work as well: a store that fails, and bad
    settings (an absent device), unless `keep_going`."""
    return isinstance(error, StoreError) or (isinstance(error, SettingsError) and not keep_going)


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
