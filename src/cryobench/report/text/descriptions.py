"""The tables that say what was run on what, at which rates, and what each model costs to run."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import product

import numpy as np

from cryobench.config.heads import HEAD_KINDS
from cryobench.config.protocols import Protocol
from cryobench.datasets.declaration import SPLITS
from cryobench.datasets.manifest import Manifest
from cryobench.evaluation.results import Result
from cryobench.experiment.jobs import Job
from cryobench.exporting.methods import bands_seen
from cryobench.render.tables import CsvRow, Shown, Table, Value, formatted, marked, shown
from cryobench.report.stats.analysis import Analysis

HASH_SHOWN = 10
CANDIDATE_COLUMNS = ("fold", "lr", "status", "steps", "val_miou", "chosen")


def split_table(dataset: str, manifest: Manifest) -> Table:
    rows: list[list[Value]] = []
    views = {f"fold {fold + 1}: ": manifest.seen_as(fold) for fold in range(manifest.folds)}
    for (fold, view), split in product((views or {"": manifest}).items(), SPLITS):
        tiles = view.split(split)
        scenes, groups = {t.scene for t in tiles}, sorted({t.group for t in tiles})
        cell = shown(len(groups))
        if len(groups) < min(len(scenes), 4):
            cell = Shown(len(groups), ", ".join(groups), {"named": ", ".join(groups)})
        shares = (formatted(share, ".1f") for share in view.class_shares(split))
        rows.append([fold + split, len(tiles), len(scenes), cell, *shares])
    ranges = (
        f"{band} {low:.5g} to {high:.5g}"
        for band, (low, high) in zip(manifest.band_labels, manifest.band_ranges, strict=True)
    )
    notes = [f"Band values: {'; '.join(ranges)}."]
    if views:
        notes.append("Scores pool the folds' tests, so each scene counts once.")
    if manifest.gap:
        notes.append(f"A fold uses no label within {manifest.gap} px of its test blocks.")
    return Table(
        f"{dataset}-splits",
        f"{dataset}: splits",
        ["split", "tiles", "scenes", "groups", *(f"{name}, %" for name in manifest.classes)],
        rows,
        " ".join(notes),
    )


def head_of(analysis: Analysis, result: Result) -> str:
    """The name of the one that it was trained with, or else of the one that it will be."""
    if result.chosen:
        return HEAD_KINDS[result.chosen.spec.model.head.kind].name
    setup = analysis.study.setups[result.cell.dataset, result.cell.encoder]
    return setup.fitting(result.cell.protocol).head(setup.head).name


def inputs_table(analysis: Analysis, dataset: str) -> Table:
    rows: list[list[Value]] = []
    manifest = analysis.data[dataset].manifest
    for name in analysis.study.encoders_of(dataset):
        setup = analysis.study.setups[dataset, name]
        variant = f"{setup.encoder.variant}: " if setup.encoder.variant else ""
        seen = variant + bands_seen(setup, manifest)
        if setup.left_out:
            seen += f"; left out for lack of a wavelength: {', '.join(setup.left_out)}"
        weights = setup.encoder.weights
        licence = setup.encoder.licence if weights else None
        given = weights.file if weights and weights.path else None
        own = (r for r in analysis.results if (r.cell.dataset, r.cell.encoder) == (dataset, name))
        heads = {head_of(analysis, result): None for result in own if result.candidates}
        encoder = Shown(name, analysis.study.names[name])
        rows.append([encoder, seen, setup.normalisation, licence, ", ".join(heads), given])
    columns = ["encoder", "bands", "statistics", "licence of the weights", "head", "starts from"]
    return Table(f"{dataset}-inputs", f"{dataset}: what each encoder saw", columns, rows, labels=6)


def class_table(analysis: Analysis, dataset: str) -> Table:
    rows: list[list[Value]] = []
    for board in analysis.boards:
        for name, row in board.rows.items():
            entry = row.entries[dataset]
            if entry.values and (found := [r.scores for r in entry.results if r.scores]):
                iou = zip(np.mean([s.iou for s in found], axis=0), found[0].counted, strict=True)
                miou = marked(shown(entry.mean), entry.flagged)
                labels = board.title, analysis.named(name)
                rows.append([*labels, miou, *(v if ok else None for v, ok in iou)])
    columns = ["protocol", "encoder", "mIoU", *analysis.data[dataset].manifest.classes]
    note = "IoU is the overlap of map and labels for one class, and mIoU is its mean."
    return Table(f"{dataset}-classes", f"{dataset}: IoU by class", columns, rows, note, labels=2)


def provenance_table(analysis: Analysis) -> Table:
    def short(text: str | None) -> Shown:
        return Shown(text, (text or "").rpartition("/")[2][:HASH_SHOWN])

    rows: list[list[Value]] = []
    for result in analysis.results:
        if not (result.evaluation and result.data and result.scores):
            continue
        cell = result.cell
        trained: list[Value] = [None] * 7
        if chosen := result.chosen:
            folders = [job.folder for job in result.jobs]
            machine = chosen.record.machine
            trained = [
                Shown(cell.seed, str(cell.seed)),
                formatted(result.rate, "g"),
                result.epoch,
                short(chosen.spec.model.encoder.weights_sha256),
                Shown(" ".join(folders), " ".join(short(own).text for own in folders)),
                machine.device,
                " ".join(machine.versions.get(name, "") for name in ("cryobench", "torch")),
            ]
        data = short(result.data.version), short(result.data.pin)
        labels = cell.dataset, cell.encoder, cell.board
        miou = marked(shown(result.scores.miou), result.flagged)
        rows.append([*labels, miou, *data, short(result.folder), *trained])
    return Table(
        "provenance",
        "Where each score comes from",
        [
            *("dataset", "encoder", "protocol", "mIoU", "data", "pin", "evaluation"),
            *("seed", "rate", "epoch", "weights", "training", "device", "cryobench, torch"),
        ],
        rows,
        "Hashes and the store's folders are cut short here, and whole in the CSV file.",
        labels=3,
    )


def candidate_rows(analysis: Analysis, result: Result) -> Iterator[CsvRow]:
    """None for a cell that had no rates to choose from."""
    if len({training.lr for training in result.candidates}) < 2:
        return
    chosen = {job.training for job in result.jobs}
    for training, job in result.candidates.items():
        steps, counts = _reached(job)
        yield {
            "fold": training.fold,
            "lr": training.lr,
            "status": analysis.ledger.status(training)[0],
            "steps": steps,
            "val_miou": analysis.study.scores(counts).miou if counts else None,
            "chosen": training in chosen,
        }


def _reached(job: Job | None) -> tuple[int, list[list[int]] | None]:
    if job and job.stored_record:
        return job.record.history.steps, job.record.history.best.counts if job.is_done else None
    return max(job.rungs.items(), default=(0, None)) if job else (0, None)


def halving_table(analysis: Analysis) -> Table | None:
    board = analysis.search_board
    if not (board and any(result.pruned for result in analysis.results)):
        return None
    rates = analysis.study.settings.lr_search.rates
    rows: list[list[Value]] = []
    for name, row in board.rows.items():
        for dataset, entry in row.entries.items():
            found = [own for result in entry.results for own in candidate_rows(analysis, result)]
            fates = (Counter(_fate(own) for own in found if own["lr"] == lr) for lr in rates)
            rows.append([analysis.named(name), dataset, *map(_in_words, fates)])
    return Table(
        "halving",
        "What became of each rate",
        ["encoder", "dataset", *(f"{rate:g}" for rate in rates)],
        rows,
        "A pruned rate was behind on validation, and was stopped early. It might have caught up: "
        "set lr_search.halving to false and run again, and it goes on from where it stopped.",
        labels=2 + len(rates),
    )


def _fate(row: CsvRow) -> str:
    if row["status"] == "pruned":
        return f"pruned at step {row['steps']}"
    return "chosen" if row["chosen"] else str(row["status"])


def _in_words(fates: Counter[str]) -> str:
    return ", ".join(fate + f" ({n})" * (fates.total() > 1) for fate, n in fates.most_common())


def mean_per_megapixel(analysis: Analysis, protocol: Protocol) -> dict[str, float]:
    by_encoder = defaultdict(list)
    for cost in analysis.costs.values():
        if cost.per_megapixel and cost.fitting == protocol.fitting:
            by_encoder[cost.encoder].append(cost.per_megapixel)
    return {name: statistics.fmean(values) for name, values in by_encoder.items()}


def cost_table(analysis: Analysis) -> Table:
    def figure(value: float | None, unit: float) -> Value:
        scaled = None if value is None else value / unit
        return formatted(scaled, ",.0f" if scaled and scaled >= 100 else ".3g")

    rows: list[list[Value]] = [
        [
            *(c.dataset, Shown(c.encoder + tag, analysis.names[c.encoder] + tag)),
            *(c.device, "{}x{}".format(*c.window)),
            figure(c.parameters, 1e6),
            figure(c.profile.multiply_adds if c.profile else None, 1e9),
            figure(c.per_megapixel, 1),
            figure(c.profile.seconds if c.profile else None, 1e-3),
            figure(c.profile.peak_bytes if c.profile else None, 1e6),
        ]
        for c in analysis.costs.values()
        for tag in [f" ({c.fitting.tag})" * bool(c.fitting.tag)]
    ]
    figures = "parameters, M", "multiply-adds, G", "G a megapixel", "latency, ms", "memory, MB"
    return Table(
        "costs",
        "Cost of one window",
        ["dataset", "encoder", "device", "window", *figures],
        rows,
        "A window is the piece of an image that a model takes at once. Lower is cheaper. "
        "Parameters include frozen ones. Multiply-adds are counted as the layers were published. "
        "Latency and peak memory are for a batch of one as cryobench runs it on that device, which "
        "keeps rearranged copies of the head's weights.",
        labels=4,
        best=dict.fromkeys(figures, "lowest"),
    )
