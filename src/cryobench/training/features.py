"""A frozen encoder's validation features, kept on this machine's disk.

The windows of validation are fixed, so all of a training's passes can share them, and so can other
seeds and protocols. Those of training are random crops, and are not kept.
"""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from cryobench.datasets.statistics import Normalisation
from cryobench.downloads import cache_folder
from cryobench.errors import StoreError
from cryobench.hashing import content_key
from cryobench.progress import log
from cryobench.store.folder import FolderStore
from cryobench.store.tensors import save_tensors
from cryobench.training.records import Machine, TrainingSpec

# Left free for checkpoints and results, which matter more.
SPARE_BYTES = 5 * 10**9
# Listing what has no bearing means that a field added later is in the key.
_OF_THE_DECODER_OR_TRAINING = {
    *("train_data", "statistics_data", "classes", "width", "seed", "lr", "weight_decay"),
    *("epochs", "eval_interval", "epoch_steps", "label_share"),
}


def features_key(spec: TrainingSpec, normalisation: Normalisation, machine: Machine) -> str:
    """With the machine and the batch size, because they decide the rounding."""
    encoder = spec.model_dump(mode="json", exclude=_OF_THE_DECODER_OR_TRAINING)
    # Random weights are drawn from the seed, and a plug-in may take its width from the settings.
    drawn = None if spec.tensors_sha256 else (spec.seed, spec.width)
    return content_key(encoder, drawn, normalisation.model_dump(), machine.model_dump())


class FeatureCache:
    """A file for each batch. Other keys make room, the least recently used first. What does not
    fit, or cannot be read, is computed again."""

    def __init__(self, key: str, budget_bytes: float) -> None:
        self._files = FolderStore(cache_folder() / "features" / key)
        self._budget, self._is_full = budget_bytes, False
        self._own = 0
        self._others: list[tuple[Path, int]] = []
        with suppress(OSError):
            self._files.folder.mkdir(parents=True, exist_ok=True)
            self._files.folder.touch()
            self._own = _size(self._files.folder)
            folders = sorted(self._files.folder.parent.iterdir(), key=lambda f: f.stat().st_mtime)
            self._others = [(f, _size(f)) for f in folders if f != self._files.folder]

    def read(self, batch: int) -> list[Tensor]:
        """Empty if it is not kept."""
        try:
            maps = load_file(self._files.folder / f"{batch}.safetensors")
        except (OSError, SafetensorError):
            return []
        return [maps[str(level)] for level in range(len(maps))]

    def write(self, batch: int, maps: Sequence[Tensor]) -> None:
        if self._is_full:
            return
        try:
            self._is_full = not self._make_room(sum(m.nbytes for m in maps))
            if not self._is_full:
                named = {str(level): features for level, features in enumerate(maps)}
                self._own += save_tensors(self._files, f"{batch}.safetensors", named)
        except (OSError, StoreError) as error:
            log.warning("validation features are not kept: %s", error)
            self._is_full = True

    def _make_room(self, needed: int) -> bool:
        def fits() -> bool:
            used = self._own + sum(size for _, size in self._others)
            free = shutil.disk_usage(self._files.folder.parent).free
            return needed <= min(self._budget - used, free - SPARE_BYTES)

        while self._others and not fits():
            shutil.rmtree(self._others.pop(0)[0], ignore_errors=True)
        return fits()


def _size(folder: Path) -> int:
    return sum(FolderStore(folder).sizes("").values())
