"""A study's results with their statistics: all that the report is drawn from."""

import statistics
from collections.abc import Iterable

from cryobench.config.protocols import EXTERNAL, Protocol
from cryobench.evaluation.results import Result, external_results, result_of
from cryobench.experiment.grid import cells
from cryobench.experiment.ledger import Ledger
from cryobench.metrics.intervals import ENOUGH_GROUPS
from cryobench.report.stats.comparisons import Contest, Guest, Resampled
from cryobench.report.stats.leaderboard import Leaderboard, contenders, leaderboards


class Analysis:
    """The results of a study, ranked and compared.

    `unet` is the label of the model that the others are held against, if the grid has one.
    `baselines` are the mIoU of the best constant answer, by dataset.
    """

    def __init__(self, ledger: Ledger) -> None:
        self.ledger, self.study = ledger, ledger.study
        study = self.study
        self.results = [result_of(ledger, cell) for cell in cells(study)] + external_results(ledger)
        self.data = {name: data for name in study.datasets if (data := ledger.data(name))}
        self.boards = leaderboards(self.results)
        setups = {label: setup for (_, label), setup in study.setups.items()}
        self.unet = next((name for name, setup in setups.items() if setup.is_baseline), None)
        self.pretrained = [name for name, setup in setups.items() if setup.encoder.weights]
        self.baselines = {
            n: study.scores(data.constant_counts).miou for n, data in self.data.items()
        }
        skip_absent = study.settings.rules_in_force.skip_absent_classes
        self.resampled = Resampled(
            self.results, self.data, study.settings.report.draws, skip_absent
        )
        self.contests = [Contest(b, self.resampled, self._guests(b)) for b in self.boards]
        self.contenders = {n: contenders(self.results, self.boards, n) for n in self.data}

    def board(self, protocol: Protocol | None) -> Leaderboard | None:
        return next((board for board in self.boards if board.protocol == protocol), None)

    @property
    def few_shot_boards(self) -> list[Leaderboard]:
        few = (board for board in self.boards if board.protocol.few_labels)
        return sorted(few, key=lambda board: board.fraction)

    @property
    def all_labels_board(self) -> Leaderboard | None:
        """The one that the few-shot boards are held against."""
        return next((self.board(board.protocol.plain) for board in self.few_shot_boards), None)

    @property
    def search_board(self) -> Leaderboard | None:
        return next((board for board in self.boards if board.protocol.searches_rate), None)

    def references(self, contest: Contest) -> dict[str, str]:
        """The U-Nets that a leaderboard is held against: each one's name there, and in prose."""
        if self.unet not in contest.board.rows or self.unet is None:
            return {}
        if not contest.board.protocol.searches_rate:
            return {self.unet: "U-Net"}
        fixed = {
            name: "the fixed-rate U-Net (the paper's comparison)"
            for name, guest in contest.guests.items()
            if guest.protocol.trained
        }
        return fixed | {self.unet: "the searched U-Net"}

    def retention(self, board: Leaderboard, encoders: Iterable[str]) -> float | None:
        """In per cent: the models' mean average on a few-shot board, over that with all labels."""
        whole = self.board(board.protocol.plain)
        names = list(encoders)
        if not (whole and names and board.averages.keys() & whole.averages.keys() >= set(names)):
            return None
        few, full = (statistics.fmean(b.averages[name] for name in names) for b in (board, whole))
        return 100 * few / full if full else None

    def interval_doubts(self, dataset: str) -> list[str]:
        """Why this dataset has no verdicts or no intervals, or why they may be too narrow."""
        data = self.data[dataset]
        groups, doubts = data.test_places, []
        if data.has_leak:
            doubts.append("every verdict on its models is withheld, since its test has a leak")
        if data.few_places:
            doubts.append(f"its scores hold for these places only: {data.few_places}")
        elif groups < ENOUGH_GROUPS:
            units = "places"
            if not data.manifest.has_groups and groups == len(data.test_groups):
                units = "scenes, each taken for a place of its own unless `group` joins them"
            doubts.append(
                f"its intervals rest on {groups} {units}, and miss any rare kind of place"
            )
        return doubts

    def _guests(self, board: Leaderboard) -> dict[str, Guest]:
        guests = {}
        # A U-Net trains in full under every protocol, so any plain one has it at the fixed rate.
        with_unet = (b for b in self.boards if b.protocol.trained and self.unet in b.rows)
        plain = (b for b in with_unet if not b.protocol.plain)
        fixed = self.board(board.protocol.plain) or next(plain, None)
        if board.protocol.searches_rate and fixed and self.unet:
            guests[f"{self.unet} (fixed rate)"] = Guest(fixed.protocol, fixed.rows[self.unet])
        if (entered := self.board(EXTERNAL)) and board is not entered:
            guests |= {name: Guest(EXTERNAL, row) for name, row in entered.rows.items()}
        return guests


def gaps_by_reason(results: Iterable[Result]) -> dict[str, list[Result]]:
    gaps: dict[str, list[Result]] = {}
    for result in results:
        if result.status != "done":
            gaps.setdefault(result.reason, []).append(result)
    return gaps
