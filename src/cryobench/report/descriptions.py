"""The tables that say what was run on what."""

from itertools import product

import numpy as np

from cryobench.datasets.declaration import SPLITS
from cryobench.datasets.manifest import Manifest
from cryobench.render.methods import bands_seen
from cryobench.render.tables import Shown, Table, Value, formatted, marked, shown
from cryobench.report.analysis import Analysis

HASH_SHOWN = 10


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


def inputs_table(analysis: Analysis, dataset: str) -> Table:
    rows, manifest = [], analysis.data[dataset].manifest
    for name in analysis.study.encoders:
        setup = analysis.study.setups[dataset, name]
        variant = f"{setup.encoder.variant}: " if setup.encoder.variant else ""
        seen = variant + bands_seen(setup, manifest)
        if setup.left_out:
            seen += f"; left out for lack of a wavelength: {', '.join(setup.left_out)}"
        licence = setup.encoder.licence if setup.encoder.weights else None
        given = (
            setup.encoder.weights.file
            if setup.encoder.weights and setup.encoder.weights.path
            else None
        )
        heads = {
            setup.head_for(protocol.probes).name: None
            for protocol in analysis.study.protocols
            if not analysis.study.reason_to_leave_out(name, protocol)
        }
        rows.append([name, seen, setup.normalisation, licence, ", ".join(heads), given])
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
                rows.append([board.title, name, miou, *(v if ok else None for v, ok in iou)])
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
        cell, choice = result.cell, result.choice
        trained: list[Value] = [None] * 7
        if choice:
            chosen, folders = choice.jobs[0], [short(job.folder) for job in choice.jobs]
            machine = chosen.record.machine
            trained = [
                Shown(cell.seed, str(cell.seed)),
                formatted(choice.rate, "g") if choice.rate else None,
                choice.epoch,
                short(chosen.spec.model.encoder.weights_sha256),
                Shown(
                    " ".join(job.folder for job in choice.jobs), " ".join(f.text for f in folders)
                ),
                machine.device,
                " ".join(machine.versions.get(name, "") for name in ("cryobench", "torch")),
            ]
        data = short(result.data.version), short(result.data.pin)
        labels = cell.dataset, cell.encoder, cell.board
        miou = marked(shown(result.scores.miou), bool(result.cautions))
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
