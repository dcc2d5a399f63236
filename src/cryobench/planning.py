"""What a run would do, without doing or writing any of it."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from cryobench.datasets.inspection import InspectionCache, cache_name
from cryobench.datasets.manifest import Ingested
from cryobench.datasets.survey import listed, refusal, survey
from cryobench.errors import DataError
from cryobench.grid import cells, shards, trainings
from cryobench.ledger import Ledger
from cryobench.study import Study


def plan(study: Study) -> dict[str, Any]:
    """As JSON-ready values. A count of steps is None until the data and weights are known."""
    surveyed, notes = _current_data(study)
    ledger = Ledger(study, surveyed)
    grid = cells(study)
    results = [ledger.result(cell) for cell in grid]
    rows = []
    for shard in shards(grid):
        own = [result for result in results if result.cell.shard == shard]
        states = [ledger.state(t) for t in trainings(study, [result.cell for result in own])]
        steps = [state.job.steps if state.job else None for state in states if not state.settled]
        rows.append(
            {
                "shard": shard,
                "cells": _tally(result.status for result in own),
                "trainings": _tally(state.status for state in states),
                "steps_left": _total(steps),
            }
        )
    states = [ledger.state(training) for training in trainings(study, grid)]
    return {
        "cells": _tally(result.status for result in results),
        "trainings": _tally(state.status for state in states),
        "steps_left": _total([row["steps_left"] for row in rows]),
        "shards": rows,
        "failures": [
            {"cell": str(r.cell), "reason": r.reason} for r in results if r.status == "failed"
        ],
        "notes": study.notes + notes,
    }


def _current_data(study: Study) -> tuple[dict[str, Ingested], list[str]]:
    """Look again at datasets that were ingested here before, so that edits show in the plan.
    That decodes only the files that have changed."""
    surveyed, notes, stored = {}, [], Ledger(study)
    for name, dataset in study.datasets.items():
        cache = study.store.read(cache_name(dataset), InspectionCache)
        known = stored.ingested(name).manifest is not None
        try:
            if cache or known:
                manifest = survey(dataset, study.root, cache or InspectionCache())
                surveyed[name] = Ingested(manifest=manifest)
            elif problems := listed(dataset, study.root).problems:
                raise refusal(dataset, problems)
            else:
                notes.append(f"{name} is not ingested yet, so its steps are not known")
        except DataError as error:
            notes.append(
                f"{name} is planned from its last ingest. Here, {error}" if known else str(error)
            )
    return surveyed, notes


def _tally(statuses: Iterable[str]) -> dict[str, int]:
    found = Counter(statuses)
    return {
        "total": found.total(),
        "done": found["done"],
        "failed": found["failed"] + found["diverged"],
        "left": found["pending"],
    }


def _total(values: list[Any]) -> int | None:
    return None if None in values else sum(values)
