"""cryobench against the baseline in baseline.py, at the paper's sizes: 224 px, batches of 8, and a
ViT-B with a 512-channel UPerNet. The data is synthetic and the weights are random.

python benchmarks/run.py [--json] [--only KEY] [--device cuda] [--precision bf16] [--compile]

Each figure is the baseline's time over ours. docs/results.md says what each key times.
"""

import argparse
import json
import math
import os
import sys
import tempfile
from functools import cached_property, partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
from timing import Bench, Times, both_ways, seconds
from torch.utils.flop_counter import FlopCounterMode

from cryobench.config.training import TrainSettings
from cryobench.core.errors import SettingsError
from cryobench.inference.devices import Arithmetic, choose_device, describe_machine, keep_to

VIT_B = "timm:vit_base_patch16_224.augreg_in21k"
# With half of UPerNet's channels, this is the paper's model at half its width.
VIT_S = "timm:vit_small_patch16_224.augreg_in21k"
WINDOW, BATCH = 224, 8
TEN_BANDS = ["B2", "B3", "B4", "B5", "B6", "B7", "B8", "B8A", "B11", "B12"]
FEW_TILES = {"train": 8, "val": 2, "test": 1}
PROBED_TILES = {"train": 64, "val": 8, "test": 8}
KEYS = (
    *("few_shot_cell", "frozen_step", "validation", "loader"),
    *("unet_step", "finetune_step", "rate_search", "probe_cell"),
)

# What torch's counter does not know: a product in Winograd's gradient, and attention on a CPU.
FORMULAS = {
    torch.ops.aten.baddbmm_: lambda _, a, b, **__: 2 * math.prod(a) * b[-1],
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: (
        lambda query, key, *_, **__: 4 * math.prod(query) * key[-2]
    ),
}


class Comparisons:
    """Has a property for each key, with the seconds of both ways."""

    def __init__(self, scratch: Path, options: argparse.Namespace) -> None:
        self._folders = (scratch / str(number) for number in count())
        self._options = options
        self.peak: Times = {}

    def _bench(self, encoder: str, protocol: str, tiles: dict[str, int], **blocks: Any) -> Bench:
        options, folder = self._options, next(self._folders)
        # So that no features are kept from another key.
        os.environ["CRYOBENCH_CACHE"] = str(folder / "cache")
        bands = {"bands": blocks.pop("bands")} if "bands" in blocks else {}
        blocks["train"] = blocks.get("train", {}) | {"precision": options.precision}
        blocks["speed"] = blocks.get("speed", {}) | {"compile": options.compile}
        return Bench(folder, encoder, protocol, tiles, blocks | {"device": options.device}, **bands)

    @cached_property
    def _frozen(self) -> Bench:
        return self._bench(VIT_B, "frozen", FEW_TILES, train={"epochs": 5, "eval_interval": 1})

    @cached_property
    def few_shot_cell(self) -> Times:
        return _cells(self._frozen)

    @cached_property
    def frozen_step(self) -> Times:
        times, trainer = _steps(self._frozen), self._frozen.trainer()
        with FlopCounterMode(display=False, custom_mapping=FORMULAS) as counter:
            trainer.step(next(trainer.batches.epoch(0)))
        flop, peak = counter.get_total_flops(), _matrix_peak(trainer.arithmetic)
        share = flop / times["ours"] / peak
        self.peak = {"step_gflop": flop / 1e9, "matmul_peak_gflops": peak / 1e9, "share": share}
        return times

    @cached_property
    def validation(self) -> Times:
        bench = self._frozen
        trainer, theirs = bench.trainer(), partial(bench.baseline().counts, bench.files("val"))
        return both_ways(theirs, partial(trainer.validate, 0), trainer.arithmetic, rounds=2)

    @cached_property
    def loader(self) -> Times:
        """An epoch of 32 crops, with the files in the system's cache on both sides."""
        bench = self._bench("vit", "frozen", {"train": 32, "val": 1, "test": 1}, bands=TEN_BANDS)
        trainer, files, epochs = bench.trainer(), bench.files("train"), count()
        return both_ways(
            lambda: sum(1 for _ in files.epoch(BATCH, WINDOW)),
            lambda: sum(1 for _ in trainer.batches.epoch(next(epochs))),
            trainer.arithmetic,
            rounds=15,
        )

    @cached_property
    def unet_step(self) -> Times:
        blocks = {"train": {"crop": WINDOW}, "speed": {"winograd": True}}
        return _steps(self._bench("unet", "finetune", FEW_TILES, **blocks))

    @cached_property
    def finetune_step(self) -> Times:
        return _steps(self._bench(VIT_B, "finetune", FEW_TILES))

    @cached_property
    def rate_search(self) -> Times:
        blocks = {
            "train": {"epochs": 12, "eval_interval": 3, "batch_size": 4},
            "model": {"decoder_channels": 256},
            "lr_search": {"halving": True},
        }
        return _cells(self._bench(VIT_S, "lr_search", FEW_TILES | {"val": 1}, **blocks))

    @cached_property
    def probe_cell(self) -> Times:
        """The baseline would take hours, so it is extrapolated from its steps and validations."""
        paper, tiles = TrainSettings(), PROBED_TILES
        steps = paper.epochs * (tiles["train"] // BATCH)
        predicted = (paper.epochs // paper.eval_interval + 1) * tiles["val"] + tiles["test"]
        a_tile = self.validation["baseline"] / FEW_TILES["val"]
        baseline = steps * self.frozen_step["baseline"] + predicted * a_tile
        return {"baseline": baseline, "ours": self._bench(VIT_B, "probe", tiles).our_cell()}


def _steps(bench: Bench) -> Times:
    trainer, baseline = bench.trainer(), bench.baseline()
    theirs, ours = next(bench.files("train").epoch(BATCH, WINDOW)), next(trainer.batches.epoch(0))
    steps = partial(baseline.step, *theirs), partial(trainer.step, ours)
    return both_ways(*steps, trainer.arithmetic, rounds=3)


def _cells(bench: Bench) -> Times:
    """Each side trains every rate of the cell, and tests the one that validation chose."""
    ours, jobs = bench.our_cell(), bench.jobs
    train, val, test = map(bench.files, ("train", "val", "test"))

    def theirs() -> None:
        found = {}
        for job in jobs:
            model, best = bench.baseline(job), bench.folder / f"{job.key}.pt"
            found[best] = model.fit(train, val, best)
        model.load_state_dict(torch.load(max(found, key=found.__getitem__), weights_only=True))
        model.counts(test)

    return {"baseline": seconds(theirs), "ours": ours}


def _matrix_peak(arithmetic: Arithmetic) -> float:
    """FLOP a second, at the best of several tries, as a product or as a 1x1 convolution."""
    speeds = []
    for side in (1024, 2048, 4096):
        matrix = torch.randn(side, side, device=arithmetic.device)
        matrix = matrix.bfloat16() if arithmetic.precision == "bf16" else matrix
        pixels = matrix.view(1, 32, -1, side).movedim(-1, 1)
        products = (
            partial(torch.mm, matrix, matrix),
            partial(torch.conv2d, pixels, matrix[..., None, None]),
        )
        speeds += [2 * side**3 / seconds(product) for product in products * 4]
    return max(speeds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--only", action="append", choices=KEYS, metavar="KEY")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="fp32", help="of our side only")
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()
    try:
        device = choose_device(options.device)
    except SettingsError as error:
        sys.exit(str(error))
    keep_to(str(device))
    with tempfile.TemporaryDirectory() as scratch:
        found = Comparisons(Path(scratch), options)
        times = {key: getattr(found, key) for key in KEYS if key in (options.only or KEYS)}
    ratios = {name: round(t["baseline"] / t["ours"], 2) for name, t in times.items()}
    if options.json:
        machine = describe_machine(device).model_dump() | {"precision": options.precision}
        rest = {"seconds": times, "peak": found.peak, "machine": machine}
        extrapolated = (
            {"extrapolated": "the baseline of probe_cell"} if "probe_cell" in times else {}
        )
        print(json.dumps(ratios | rest | extrapolated, indent=2))
        return
    for name, both in times.items():
        print(f"{name:<14}{ratios[name]:>7.2f}  ({both['baseline']:.3g} s, {both['ours']:.3g} s)")
    if "probe_cell" in times:
        print("The baseline of probe_cell is extrapolated from its timed steps.")
    if peak := found.peak:
        print(f"Our step runs at {peak['share']:.0%} of {peak['matmul_peak_gflops']:.0f} GFLOP/s.")


if __name__ == "__main__":
    main()
