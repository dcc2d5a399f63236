"""The baseline: the protocol done the way the paper describes its code, written here from that
description.

The model runs layer by layer in fp32, with torch's stock AdamW. Each sample is decoded from its
GeoTIFF. Evaluation takes one tile at a time with all its windows in one batch, and runs the encoder
on every pass. Each new best model is saved whole. Nothing is slowed on purpose: the files are not
compressed, a crop is cut before it is standardised, and the frozen encoder records no gradients.
It has torch's defaults, by which a GPU rounds convolutions to TF32, and loads in the main process.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import product
from pathlib import Path

import numpy as np
import rasterio
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cryobench.core.tiling import window_offsets
from cryobench.models.encoders.declaration import Encoder
from cryobench.models.layers import resize
from cryobench.models.segmenter import build_head
from cryobench.models.spec import TrainingSpec


class Files:
    def __init__(self, split: Path, mean: Sequence[float], std: Sequence[float]) -> None:
        self.paths = sorted((split / "images").glob("*.tif"))
        self._mean, self._std = (torch.tensor(values)[:, None, None] for values in (mean, std))
        self._rng = np.random.default_rng(0)

    def read(self, path: Path, crop: int | None = None) -> tuple[Tensor, Tensor]:
        with rasterio.open(path) as file, rasterio.open(path.parents[1] / "masks" / path.name) as m:
            image, labels = torch.from_numpy(file.read()), torch.from_numpy(m.read(1))
        if crop:
            row, col = (self._rng.integers(length - crop + 1) for length in labels.shape)
            window = slice(row, row + crop), slice(col, col + crop)
            image, labels = image[:, *window], labels[window]
        return (image - self._mean) / self._std, labels.long()

    def epoch(self, batch_size: int, crop: int) -> Iterator[tuple[Tensor, Tensor]]:
        order = self._rng.permutation(len(self.paths))
        for indices in order[: len(order) // batch_size * batch_size].reshape(-1, batch_size):
            images, labels = zip(*(self.read(self.paths[i], crop) for i in indices), strict=True)
            yield torch.stack(images), torch.stack(labels)


class Baseline(nn.Module):
    def __init__(
        self, encoder: Encoder, spec: TrainingSpec, weights: Path | None, device: torch.device
    ) -> None:
        super().__init__()
        self.spec, self.device, self.is_frozen = spec, device, spec.model.trained == "head"
        self.encoder = encoder.build(spec.model.encoder.config).eval()
        if weights:
            self.encoder.load_state_dict(torch.load(weights, weights_only=True))
        with torch.no_grad():
            blank = torch.zeros(1, len(spec.model.encoder.channels), *spec.model.window)
            self.decoder = build_head(blank, self.encoder(blank), spec.model, as_published=True)
        self.to(device)
        self.optimiser = torch.optim.AdamW(
            (self.decoder if self.is_frozen else self).parameters(),
            spec.optimisation.lr,
            weight_decay=spec.optimisation.weight_decay,
        )

    def forward(self, images: Tensor) -> Tensor:
        with torch.no_grad() if self.is_frozen else nullcontext():
            maps = self.encoder(images)
        return resize(self.decoder(maps), images.shape[-2:])

    def step(self, images: Tensor, labels: Tensor) -> float:
        (self.decoder if self.is_frozen else self).train()
        loss = F.cross_entropy(self(images.to(self.device)), labels.to(self.device))
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()
        return loss.item()

    @torch.no_grad()
    def counts(self, files: Files) -> Tensor:
        self.eval()
        classes, side = self.spec.model.head.classes, self.spec.model.window[0]
        counts = torch.zeros(classes**2, dtype=torch.int64, device=self.device)
        for path in files.paths:
            image, labels = (values.to(self.device) for values in files.read(path))
            offsets = product(*(window_offsets(length, side) for length in labels.shape))
            windows = [(..., slice(r, r + side), slice(c, c + side)) for r, c in offsets]
            total = image.new_zeros(classes, *labels.shape)
            outputs = self(torch.stack([image[window] for window in windows]))
            for window, logits in zip(windows, outputs, strict=True):
                total[window] += logits
            pairs = labels * classes + total.max(dim=0).indices
            counts += torch.bincount(pairs.flatten(), minlength=classes**2)
        return counts.view(classes, classes).cpu()

    def fit(self, train: Files, val: Files, checkpoint: Path) -> float:
        """Returns the best validation score, whose model is in `checkpoint`."""
        best = -1.0
        for epoch in range(self.spec.optimisation.epochs + 1):
            counts = self.counts(val)
            miou = (counts.diag() / (counts.sum(0) + counts.sum(1) - counts.diag() + 1e-6)).mean()
            if miou > best:
                best = float(miou)
                torch.save(self.state_dict(), checkpoint)
            if epoch < self.spec.optimisation.epochs:
                for batch in train.epoch(
                    self.spec.optimisation.batch_size, self.spec.model.window[0]
                ):
                    self.step(*batch)
        return best
