"""Aggregate: tables, intervals and the report, from what is stored and without a model."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from cryobench.config.cluster import PIPELINE
from cryobench.experiment.grid import cells
from cryobench.experiment.heartbeats import mark_over
from cryobench.experiment.ledger import Ledger, note_changes
from cryobench.experiment.study import Study
from cryobench.integrations.tracking.mirror import Mirror
from cryobench.runtime.cleaning import claim, work_used
from cryobench.stages.patch import repairing
from cryobench.storage.guard import write_views

if TYPE_CHECKING:
    from cryobench.report.stats.analysis import Analysis
    from cryobench.report.text.answers import Answer
    from cryobench.report.text.points import PointAnswer


@dataclass(frozen=True)
class Summary:
    """What aggregate found, and where it put the report."""

    analysis: "Analysis"
    report: str
    local_report: Path
    answers: "Sequence[Answer]"
    point_answers: "Sequence[PointAnswer]"


def aggregate(study: Study) -> Summary:
    from cryobench.report.html.page import Page
    from cryobench.report.stats.analysis import Analysis
    from cryobench.report.text.answers import answers
    from cryobench.report.text.exports import csv_files
    from cryobench.report.text.points import point_answers

    if pipeline := os.environ.get(PIPELINE):
        mark_over(study.store, pipeline)
    store, ledger = study.store, Ledger(study)
    note_changes(ledger, study.datasets)
    if not study.is_just_ingested:
        claim(study, work_used(ledger, cells(ledger.study)))
    analysis = Analysis(ledger)
    found = answers(analysis), point_answers(analysis)
    files = csv_files(analysis) | repairing(study, Page(analysis, *found).files)
    write_views(store, "report/", {name: text.encode() for name, text in files.items()})
    with Mirror(study) as mirror:
        mirror.report(analysis)
    # From a bucket, this leaves a copy that a browser can open.
    copies = {name: store.local_path(f"report/{name}") for name in files}
    return Summary(analysis, store.address("report/index.html"), copies["index.html"], *found)
