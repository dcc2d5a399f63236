"""A frozen encoder's features, kept on this machine's disk.

The windows of validation are fixed, so all of a training's passes can share them, and so can other
seeds and protocols. Those of training are kept only where they are fixed too.
"""

import math
import os
import shutil
from collections.abc import Sequence

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from cryobench.core.errors import StoreError
from cryobench.core.hashing import content_key
from cryobench.core.progress import log
from cryobench.inference.devices import Arithmetic
from cryobench.models.segmenter import Segmenter
from cryobench.models.spec import ModelSpec
from cryobench.storage.folder import FolderStore, features_folder
from cryobench.storage.tensors import save_tensors

# Left free for checkpoints and results, which matter more.
SPARE_BYTES = 5 * 10**9
# How often the disk is looked at while the budget fills, since other processes share it.
LOOKS = 50
# Of the memory that is free when a training starts.
SHARE_RESIDENT = 0.2


@torch.no_grad()
def features_key(encoder: nn.Module, spec: ModelSpec, *conditions: object) -> str:
    """Of the encoder and its window, not the head. `conditions` are all else that the features
    depend on: the tiles, their statistics, and whatever decides the rounding."""
    # What it makes of one fixed input stands for its code and for any random weights. This cache
    # outlives a store, so a version that someone forgot to raise would not be enough.
    generator = torch.Generator().manual_seed(0)
    trial = encoder(torch.randn(1, len(spec.encoder.channels), *spec.window, generator=generator))
    own = spec.encoder.model_dump(mode="json", exclude={"width"})
    return content_key(own, spec.window, _checksum(trial), conditions)


def _checksum(maps: Sequence[Tensor]) -> str:
    flat = (features.cpu().contiguous().view(-1).view(torch.uint8) for features in maps)
    return "-".join(xxhash.xxh3_128_hexdigest(values.numpy().data) for values in flat)


class FeatureCache:
    """Keeps a frozen encoder's maps, so that each validation need not compute them again.

    A file for each batch. Other keys make room, the least recently used first. What does not fit,
    or is damaged, is computed again. It writes no more once it has written `most_bytes`.
    """

    def __init__(self, key: str, budget_bytes: float, most_bytes: float = math.inf) -> None:
        self._files = FolderStore(features_folder() / key)
        self._budget, self._is_full = budget_bytes, False
        self._room, self._allowance = 0.0, most_bytes

    def read(self, batch: int | str) -> list[Tensor]:
        """Empty if it is not kept."""
        try:
            with safe_open(self._files.folder / f"{batch}.safetensors", "pt") as file:
                maps = [file.get_tensor(str(level)) for level in range(len(file.keys()))]
                is_sound = file.metadata() == {"checksum": _checksum(maps)}
            os.utime(self._files.folder)
        except (OSError, SafetensorError):
            return []
        return maps if is_sound else []

    def write(self, batch: int | str, maps: Sequence[Tensor]) -> None:
        if self._is_full or self._allowance <= 0:
            return
        named = {str(level): features.cpu() for level, features in enumerate(maps)}
        needed = sum(features.nbytes for features in maps)
        self._allowance -= needed
        try:
            if self._room < needed:
                self._room = min(self._make_room(needed), max(needed, self._budget / LOOKS))
            if self._room < needed:
                raise StoreError("speed.feature_cache_gb is used up, or the disk nearly is")
            metadata = {"checksum": _checksum(list(named.values()))}
            self._room -= save_tensors(self._files, f"{batch}.safetensors", named, metadata)
        except (OSError, StoreError) as error:
            log.info("not all features are kept: %s", error)
            self._is_full = True

    def _make_room(self, needed: int) -> float:
        """The bytes that may now be written. Nothing is removed unless that would be enough."""
        root = self._files.folder.parent
        root.mkdir(parents=True, exist_ok=True)
        sizes = {folder: sum(FolderStore(folder).sizes("").values()) for folder in root.iterdir()}
        room = min(self._budget - sum(sizes.values()), shutil.disk_usage(root).free - SPARE_BYTES)
        others = sorted(sizes.keys() - {self._files.folder}, key=lambda f: f.stat().st_mtime)
        if room + sum(map(sizes.__getitem__, others)) >= needed:
            while room < needed:
                shutil.rmtree(others[0], ignore_errors=True)
                room += sizes[others.pop(0)]
        return room


class WindowFeatures:
    """A frozen encoder's maps. It encodes each window once, and knows it again by its pixels.

    They are kept in `cache`. Those of training also stay on the device, as far as there is room.
    """

    def __init__(self, cache: FeatureCache | None, arithmetic: Arithmetic) -> None:
        self._cache, self._arithmetic = cache, arithmetic
        self._resident: dict[str, list[Tensor]] = {}
        self._room = SHARE_RESIDENT * arithmetic.free_bytes()
        self._checksums = WeakIdKeyDictionary()

    def expect(self, images: Tensor) -> list[str]:
        """Hash a batch, as the thread that makes it may do while the last step runs."""
        if images not in self._checksums:
            self._checksums[images] = [_checksum([image]) for image in images.cpu()]
        return self._checksums[images]

    @torch.no_grad()
    def __call__(self, model: Segmenter, images: Tensor) -> list[Tensor]:
        put, cache = self._arithmetic.put, self._cache
        # Inference folds batch norm, and so rounds differently.
        names = [f"{checksum}-{int(model.training)}" for checksum in self.expect(images)]
        del self._checksums[images]
        found = {
            name: self._resident.get(name) or [*map(put, cache.read(name) if cache else ())]
            for name in dict.fromkeys(names)
        }
        new = [name for name, maps in found.items() if not maps]
        # On a CPU, rounding would depend on the batch, and so on which training came first.
        for part in [new] if new and self._arithmetic.leaves_cores_free else zip(new):
            pixels = torch.stack([images[names.index(name)] for name in part])
            levels = model.encoder(put(pixels) if pixels.is_cpu else pixels)
            for at, name in enumerate(part):
                found[name] = [level[at : at + 1].contiguous() for level in levels]
                if cache:
                    cache.write(name, found[name])
        for name, maps in found.items():
            if model.training and name not in self._resident and self._room > 0:
                self._resident[name] = [features.clone() for features in maps]
                self._room -= sum(features.nbytes for features in maps)
        return [torch.cat(level) for level in zip(*map(found.__getitem__, names), strict=True)]
