"""The paper's four protocols and three claims, on six sets of real imagery with real weights.

python benchmarks/claims.py DATA WORK

It resumes where it stopped. docs/results.md says how its trainings differ from the paper's.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from held_out_places import SETS, write_cut
from scipy.stats import ttest_1samp

from cryobench import stages
from cryobench.cli.output import print_table
from cryobench.config.loading import settings_from_dict
from cryobench.evaluation.results import Result, result_of
from cryobench.experiment.grid import cells
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.study import Study
from cryobench.models.weights import fetch_weights

ENCODERS = [
    *("timm:resnet18.a1_in1k", "galileo_nano", "hf:facebook/dinov2-small"),
    "timm:convnext_tiny.in12k_ft_in1k",
]
PROTOCOLS = ["frozen", "few_shot", "finetune", "lr_search"]
# As the paper's sets are chips, so that a tenth of the files is a tenth of the labels.
CHIP = 128
SHORTENED = {
    "recipe": "paper",
    "device": "cpu",
    "train": {"steps": 200, "batch_size": 4, "crop": 96, "lr": 1e-3, "eval_interval": 0},
    "model": {"decoder_channels": 64, "unet_width": 16},
}


def tested(name: str, encoder: str, data: Path, work: Path) -> list[Result]:
    """One encoder on one set, under each protocol."""
    folder = work / name
    grid = {"datasets": [name], "encoders": [encoder], "protocols": PROTOCOLS, "seeds": [0]}
    own = {"grid": grid, "datasets": {name: write_cut(name, "a", data, folder, CHIP)}}
    study = Study.from_settings(settings_from_dict(SHORTENED | own), folder)
    if encoder == "galileo_nano":
        weights = data / "galileo_nano" / "encoder.pt"
        fetch_weights(study.store, [study.encoder_of(name, encoder)], weights)
    for stage in stages.ingest, stages.patch, stages.train, stages.evaluate:
        stage(study)
    ledger = Ledger(study)
    found = {cell.protocol.name: result_of(ledger, cell) for cell in cells(study)}
    return [found[protocol] for protocol in PROTOCOLS]


def miou_of(result: Result) -> float:
    if not result.scores:
        raise RuntimeError(f"{result.cell} has no score: {result.reason}")
    return result.scores.miou


def with_interval(by_set: np.ndarray) -> str:
    """The sets are the sample, so the interval also holds the luck of each one's seed."""
    low, high = ttest_1samp(by_set, 0).confidence_interval()
    return f"{by_set.mean():+.1f} ({low:+.1f} to {high:+.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--encoders", nargs="+", default=ENCODERS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    results = [
        [tested(name, encoder, options.data, options.work) for name in SETS]
        for encoder in ["unet", *options.encoders]
    ]
    names = [own[0][0].cell.called for own in results]
    # By model, set and protocol.
    miou = np.array([[list(map(miou_of, on_set)) for on_set in own] for own in results])
    for at, protocol in enumerate(PROTOCOLS):
        scores = np.column_stack([miou[..., at], miou[..., at].mean(axis=1)])
        rows = [[name, *map("{:.1f}".format, own)] for name, own in zip(names, scores, strict=True)]
        print_table(f"Test mIoU, {protocol}", ["model", *SETS, "mean"], rows)
    frozen, few, _, searched = np.moveaxis(miou, -1, 0)
    measures = np.stack([frozen, searched, 100 * few / frozen], axis=1)
    leads = measures[1:] - measures[0]
    each = zip([*names[1:], "their mean"], [*leads, leads.mean(axis=0)], strict=True)
    print_table(
        "The lead over U-Net, with a 95 % interval",
        ["model", "frozen", "both searched", "share kept with few labels"],
        [[name, *map(with_interval, own)] for name, own in each],
    )
    for name, (full, few, *_) in zip(SETS, results[0], strict=True):
        tiles = len(few.jobs[0].tiles), len(full.jobs[0].tiles)
        print("{}: few labels are {} of {} chips.".format(name, *tiles), end=" ")
        print(f"One class everywhere scores {full.baseline:.1f}.")


if __name__ == "__main__":
    main()
