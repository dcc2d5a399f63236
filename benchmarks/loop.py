"""How busy the training loop would keep a GPU, found without one: each step is a wait of 10 ms, and
the store takes 100 MB a second. The crops are `best`'s on a GPU, from synthetic 10-band tiles.

python benchmarks/loop.py [--crop 512] [--bands 3]
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
from run import TEN_BANDS
from timing import Bench

from cryobench.core.labels import Pixels
from cryobench.inference.devices import Arithmetic
from cryobench.storage.folder import FolderStore
from cryobench.training.checkpoint import Checkpoint

STEP_SECONDS, STEPS, BYTES_A_SECOND, SECONDS_UNSAVED = 0.01, 1500, 1e8, 8


class SlowBucket(FolderStore):
    sent = 0

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        with super().writing(name) as scratch:
            yield scratch
            time.sleep(scratch.stat().st_size / BYTES_A_SECOND)
            self.sent += scratch.stat().st_size


def main(folder: Path, crop: int, bands: int) -> None:
    # A GPU would be busy validating too, but here that is the processor's work.
    train = {"steps": STEPS, "crop": crop, "batch_size": 8, "eval_interval": 0}
    settings = {"recipe": "best", "train": train, "model": {"unet_width": 64}}
    tiles = {"train": 24, "val": 1, "test": 1}
    trainer = Bench(folder, "unet", "finetune", tiles, settings, TEN_BANDS[:bands]).trainer()
    bucket, waits = SlowBucket(folder / "bucket"), []

    def step(batch: Pixels) -> None:
        started = time.perf_counter()
        time.sleep(STEP_SECONDS)
        waits.append((started, time.perf_counter()))
        trainer.history.steps += 1

    # The optimiser's moments are most of a checkpoint.
    trainer.step(Pixels(*(own[:2, ..., :32, :32] for own in trainer.batches.batch(0))))
    with (
        patch.object(Arithmetic, "leaves_cores_free", True),
        patch.object(trainer, "step", step),
        trainer.arithmetic.in_force(),
    ):
        trainer.fit(checkpoint := Checkpoint(bucket, "training", SECONDS_UNSAVED), "waiting")
    checkpoint.wait()
    share = sum(end - start for start, end in waits) / (waits[-1][1] - waits[0][0])
    cores = f"{torch.get_num_threads()} cores"
    print(f"Busy {share:.0%} of the time on {cores}, and {bucket.sent / 1e6:.0f} MB were sent.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--crop", type=int, default=256)
    parser.add_argument("--bands", type=int, default=10)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), options.crop, options.bands)
