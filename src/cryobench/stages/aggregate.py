"""Aggregate: tables and the report, from what is stored and without a model."""

from dataclasses import dataclass
from pathlib import Path

from cryobench.grid import cells
from cryobench.ledger import Ledger, Result
from cryobench.report.leaderboard import Leaderboard, leaderboards
from cryobench.report.page import render_page
from cryobench.report.tables import audit_table, class_table, results_table
from cryobench.study import Study
from cryobench.tracking.mirror import Mirror


@dataclass(frozen=True)
class Summary:
    results: list[Result]
    boards: list[Leaderboard]
    caveats: dict[str, list[str]]
    report: str
    local_report: Path

    @property
    def gaps(self) -> list[Result]:
        return [result for result in self.results if result.status != "done"]


def aggregate(study: Study) -> Summary:
    ledger = Ledger(study)
    results = [ledger.result(cell) for cell in cells(study)]
    boards = leaderboards(results)
    files = {
        "results.csv": results_table(study, results),
        "classes.csv": class_table(results),
        "audit.csv": audit_table(ledger),
        "index.html": render_page(ledger, results, boards),
    }
    for name, text in files.items():
        study.store.write_bytes(f"report/{name}", text.encode())
    with Mirror(study) as mirror:
        mirror.report(results)
    # From a bucket, this leaves a copy that a browser can open.
    copies = {name: study.store.local_path(f"report/{name}") for name in files}
    caveats = {
        name: data.manifest.caveats for name in study.datasets if (data := ledger.data(name))
    }
    return Summary(
        results, boards, caveats, study.store.address("report/index.html"), copies["index.html"]
    )
