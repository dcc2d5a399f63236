"""A study's results with their statistics: all that the report is drawn from."""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

from cryobench.config.protocols import EXTERNAL, Fitting, Protocol
from cryobench.core.diagnostics import Diagnostic
from cryobench.core.text import count
from cryobench.datasets.manifest import THIN_VALIDATION
from cryobench.evaluation.measuring import Scorer
from cryobench.evaluation.metrics import Measures
from cryobench.evaluation.results import Result, external_records, external_results, result_of
from cryobench.experiment.earlier import earlier_rules
from cryobench.experiment.evaluations import MeasuresRecord
from cryobench.experiment.grid import Cell, cells
from cryobench.experiment.ledger import Ledger
from cryobench.inference.records import Profile
from cryobench.metrics.intervals import ENOUGH_GROUPS
from cryobench.render.tables import Shown
from cryobench.report.stats.comparisons import Comparison, Contest, Guest, Resampled
from cryobench.report.stats.leaderboard import Contender, Leaderboard, contenders, leaderboards
from cryobench.storage.migrations import first_profile_file


class Cost(NamedTuple):
    """What one model takes to run on one window of a dataset.

    `passes` is how often a map runs it for each window's worth of ground, given overlap and flips.
    """

    dataset: str
    encoder: str
    fitting: Fitting
    window: tuple[int, int]
    device: str
    parameters: int
    profile: Profile | None
    passes: float
    pixel_metres: float | None

    @property
    def extent(self) -> str:
        """What `mapping_seconds` is for."""
        return "100 km2" if self.pixel_metres else "100 megapixels"

    @property
    def mapping_seconds(self) -> float | None:
        """The model's own work, without reading or writing files."""
        windows = 1e8 / (self.pixel_metres or 1) ** 2 / (self.window[0] * self.window[1])
        return self.profile.seconds * windows * self.passes if self.profile else None

    @property
    def per_megapixel(self) -> float | None:
        """In G multiply-adds. Unlike the count for a window, it can be compared between models."""
        operations = self.profile and self.profile.multiply_adds
        return operations / 1e3 / (self.window[0] * self.window[1]) if operations else None


class Analysis:
    """The results of a study, ranked and compared.

    `unet` is the label of the model that the others are held against, if the grid has one, and
    `names` has what people call each label.
    `baselines` are the mIoU of the best constant answer, by dataset. `twins` has, for each dataset
    with the labels and split of an earlier one, that one's name. The datasets that are tested at
    chosen points have no mIoU, so their results are in `at_points`, and in none of the rest.
    """

    def __init__(self, ledger: Ledger) -> None:
        self.ledger, self.study = ledger, ledger.study
        study = self.study
        self.every_result = [result_of(ledger, c) for c in cells(study)] + external_results(ledger)
        self.every_data = {name: data for name in study.datasets if (data := ledger.data(name))}
        self.at_points = {
            name: [result for result in self.every_result if result.cell.dataset == name]
            for name, data in self.every_data.items()
            if data.is_tested_at_points
        }
        self.results = [r for r in self.every_result if r.cell.dataset not in self.at_points]
        self.data = {n: data for n, data in self.every_data.items() if n not in self.at_points}
        self.twins: dict[str, str] = {}
        for (first, ours), (name, theirs) in combinations(self.data.items(), 2):
            if self.twins.keys().isdisjoint([first, name]) and ours.has_labels_of(theirs):
                self.twins[name] = first
        self.boards = leaderboards(self.results, self.twins)
        setups = {label: setup for (_, label), setup in study.setups.items()}
        self.unet = next((name for name, setup in setups.items() if setup.is_baseline), None)
        self.pretrained = [name for name, setup in setups.items() if setup.encoder.weights]
        self.baselines = {
            n: study.scores(data.constant_counts).miou for n, data in self.data.items()
        }
        skip_absent = study.settings.rules_in_force.skip_absent_classes
        self.resampled = Resampled(
            self.results, self.data, study.settings.report.draws, skip_absent, self.twins
        )
        self.contests = [Contest(b, self.resampled, self._guests(b)) for b in self.boards]
        self.names = {n: row.name for contest in self.contests for n, row in contest.rows.items()}
        self.contenders = {n: contenders(study, self.results, self.boards, n) for n in self.data}

    def named(self, label: str) -> Shown:
        """For a table: readers get an encoder's name, and its CSV file the label."""
        return Shown(label, self.names[label])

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

    def validation_miou(self, *seeds: Result) -> float:
        """The mean over those that have a model."""
        return statistics.fmean(self.study.scores(own.val_counts).miou for own in seeds if own.jobs)

    def gap_on_test(self, ours: Contender, theirs: Contender) -> Comparison | None:
        """Our mIoU minus theirs, over all seeds, as one of the comparisons with every rival."""
        dataset = ours.best.cell.dataset
        first, second = (self.resampled.of_entry(own.entry) for own in (ours, theirs))
        tested = sum(bool(own.best.jobs and own.entry.values) for own in self.contenders[dataset])
        limit = self.resampled.limit(dataset)
        return Comparison(first, second, tested - 1, limit) if first and second else None

    @cached_property
    def twin_comparisons(self) -> list[tuple[str, Comparison]]:
        """Each with its leaderboard's title. Its `a` is the model, and `b` the earlier dataset."""
        return [
            (contest.board.title, found)
            for name, first in self.twins.items()
            for contest in self.contests
            for found in contest.of_twins(name, first)
        ]

    def measures(self, *seeds: Result) -> Measures:
        """Every metric of a result, or its mean over an entry's. Empty if one has no score."""
        return self._measures.get(_evaluations(seeds), {})

    @cached_property
    def _measures(self) -> dict[tuple[object, ...], Measures]:
        scorers = {name: Scorer(data) for name, data in self.data.items()}
        found: dict[tuple[object, ...], Measures] = {}
        # A model's seeds are taken together, since a grid's records would not fit in memory.
        for entry in (e for b in self.boards for r in b.rows.values() for e in r.entries.values()):
            if _evaluations(entry.results) in found:
                continue
            seeds = []
            for result in entry.results:
                if result.evaluation:
                    record = self.ledger.store.read(result.measures_file, MeasuresRecord)
                    scorer = scorers[result.cell.dataset]
                    seeds.append(scorer.sums(result.evaluation.scenes, record))
                    found[_evaluations([result])] = scorer.measures(seeds[-1:])
            if len(entry.values) > 1:
                found[_evaluations(entry.results)] = scorer.measures(seeds)
        return found

    @cached_property
    def costs(self) -> dict[tuple[str, str, Fitting], Cost]:
        """Of each architecture that was tested."""
        found = {}
        for result in self.results:
            key, job = _architecture(result.cell), result.chosen
            if key not in found and job and result.evaluation:
                device, window = result.evaluation.machine.device, job.spec.model.as_mapped.window
                names = job.profile_file(device), first_profile_file(job.spec.model_dump(), device)
                stored = (self.ledger.store.read(name, Profile) for name in names)
                views = (8 if window[0] == window[1] else 4) if job.inference.flips else 1
                found[key] = Cost(
                    *(*key, window, device, job.record.parameters),
                    profile=next(filter(None, stored), None),
                    passes=views / (1 - job.inference.overlap) ** 2,
                    pixel_metres=job.data.pixel_metres,
                )
        return found

    def cost_of(self, cell: Cell) -> Cost | None:
        return self.costs.get(_architecture(cell))

    @cached_property
    def diagnostics(self) -> list[Diagnostic]:
        """Of the datasets, the cells and the whole study. The gravest come first."""
        return [
            *(own for data in self.every_data.values() for own in data.diagnostics),
            *(own for result in self.every_result for own in result.diagnostics),
            *(own for name in self.data for own in self._of_splits(name)),
            *self._of_study(),
        ]

    def interval_diagnostics(self, dataset: str) -> Iterator[Diagnostic]:
        """Why this dataset has no verdicts or no intervals, or why they may be too narrow."""
        data = self.data[dataset]
        if data.has_leak:
            message = "every verdict on its models is withheld, since its test has a leak"
            yield Diagnostic("withheld", message, dataset)
        if data.few_places:
            message = f"its scores hold for these places only: {data.few_places}"
            yield Diagnostic("few places", message, dataset)
        elif (groups := data.test_places) < ENOUGH_GROUPS:
            units = "places"
            if not data.manifest.has_groups and groups == len(data.test_groups):
                units = "scenes, each taken for a place of its own unless `group` joins them"
            message = f"its intervals rest on {groups} {units}, and miss any rare kind of place"
            yield Diagnostic("narrow intervals", message, dataset)

    def _of_splits(self, name: str) -> Iterator[Diagnostic]:
        manifest = self.data[name].manifest
        yield from self.interval_diagnostics(name)
        thin = (own for own in manifest.diagnostics if own.code == THIN_VALIDATION)
        yield from (replace(own, subject=name) for own in thin)
        if self.study.settings.rules_in_force.separate_scenes and not manifest.scenes_known:
            message = "its tiles do not name their scenes, so its splits may share some"
            yield Diagnostic("unknown scenes", message, name)

    def _of_study(self) -> Iterator[Diagnostic]:
        if missing := [result for result in self.results if result.status != "done"]:
            share = f"{len(missing):,} of {count(len(self.results), 'model')}"
            yield Diagnostic("no score", f"No score for {share}")
        yield from (Diagnostic("excluded", str(reason)) for reason in self.study.exclusions)
        yield from earlier_rules(job for result in self.results for job in result.jobs)
        if len(self.study.settings.grid.seeds) == 1 and self.results:
            yield Diagnostic(
                "one seed",
                "With one seed, intervals cover only the choice of test places. Another seed can "
                "move a score by several points",
            )
        current = {(result.cell.dataset, result.cell.encoder) for result in self.results}
        for record in external_records(self.ledger.store):
            if record.dataset in self.data and (record.dataset, record.name) not in current:
                yield Diagnostic(
                    "stale masks",
                    f"{record.name} is left out of {record.dataset}: its masks were entered for "
                    "other test data. Run `cryobench score` again",
                )

    @property
    def gaps(self) -> dict[str, list[Result]]:
        """The cells that have no score, by the reason."""
        found: dict[str, list[Result]] = {}
        for result in self.every_result:
            if result.status != "done":
                found.setdefault(result.reason, []).append(result)
        return found

    def _guests(self, board: Leaderboard) -> dict[str, Guest]:
        guests = {}
        # A U-Net trains in full under every protocol, so any plain one has it at the fixed rate.
        with_unet = (b for b in self.boards if b.protocol.trained and self.unet in b.rows)
        plain = (b for b in with_unet if not b.protocol.plain)
        fixed = self.board(board.protocol.plain) or next(plain, None)
        if board.protocol.searches_rate and fixed and self.unet:
            row = replace(fixed.rows[self.unet], name=f"{self.study.names[self.unet]} (fixed rate)")
            guests[f"{self.unet} (fixed rate)"] = Guest(fixed.protocol, row)
        if (entered := self.board(EXTERNAL)) and board is not entered:
            guests |= {name: Guest(EXTERNAL, row) for name, row in entered.rows.items()}
        return guests


def _evaluations(seeds: Sequence[Result]) -> tuple[object, ...]:
    """Protocols may share them."""
    return tuple((result.cell.dataset, result.folder) for result in seeds)


def _architecture(cell: Cell) -> tuple[str, str, Fitting]:
    return cell.dataset, cell.encoder, cell.protocol.fitting
