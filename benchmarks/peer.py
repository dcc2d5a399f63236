"""The short script that `best` is held against: segmentation-models-pytorch's U-Net on a
ResNet-18, with flips, turns and brightness, cross-entropy plus Dice, and one cycle."""

from collections.abc import Callable, Sequence

import numpy as np
import segmentation_models_pytorch as smp
import torch
from real_sets import BATCH, CROP, ENCODER, STEPS
from torch import Tensor
from torch.nn import functional as F

from cryobench.core.labels import IGNORED, NO_DATA, Pixels
from cryobench.metrics.confusion import confusion

RATE, WEIGHT_DECAY, BRIGHTNESS = 1e-3, 1e-2, 0.2
STRIDE = 32
# At the head's rate it forgets its pre-training, so it gets a tenth.
OUR_ENCODER, ITS_RATE = "convnext_tiny.in12k_ft_in1k", RATE / 10


def trained(
    train: Sequence[Pixels], classes: int, seed: int, with_our_encoder: bool = False
) -> Callable[[Sequence[Pixels]], np.ndarray]:
    """Gives a function that predicts each image whole, and returns the confusion matrix."""
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    values = np.hstack([tile.image[:, tile.labels != NO_DATA] for tile in train])
    mean, std = (moment[:, None, None] for moment in (values.mean(axis=1), values.std(axis=1)))

    def standardised(image: np.ndarray) -> Tensor:
        return torch.tensor((image - mean) / std, dtype=torch.float32)

    def crop() -> tuple[Tensor, Tensor]:
        image, labels = train[int(rng.integers(len(train)))]
        row, col = rng.integers(np.subtract(labels.shape, CROP) + 1)
        rows, cols = slice(row, row + CROP), slice(col, col + CROP)
        x, y = standardised(image[:, rows, cols]), torch.tensor(labels[rows, cols]).long()
        y[y == NO_DATA] = IGNORED
        if rng.random() < 0.5:
            x, y = x.flip(-1), y.flip(-1)
        turns = int(rng.integers(4))
        gain, offset = rng.uniform(-BRIGHTNESS, BRIGHTNESS, 2)
        return x.rot90(turns, (-2, -1)) * (1 + gain) + offset, y.rot90(turns, (-2, -1))

    name, rate = (OUR_ENCODER, ITS_RATE) if with_our_encoder else (ENCODER, RATE)
    model = smp.Unet(f"tu-{name}", encoder_weights=True, in_channels=len(mean), classes=classes)
    head = [*model.decoder.parameters(), *model.segmentation_head.parameters()]
    groups = [{"params": model.encoder.parameters()}, {"params": head}]
    optimiser = torch.optim.AdamW(groups, RATE, weight_decay=WEIGHT_DECAY)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, [rate, RATE], total_steps=STEPS)
    dice = smp.losses.DiceLoss("multiclass", ignore_index=IGNORED)
    for _ in range(STEPS):
        images, labels = map(torch.stack, zip(*(crop() for _ in range(BATCH)), strict=True))
        with torch.autocast("cpu", enabled=with_our_encoder):
            logits = model(images).float()
        optimiser.zero_grad()
        (F.cross_entropy(logits, labels, ignore_index=IGNORED) + dice(logits, labels)).backward()
        optimiser.step()
        schedule.step()

    @torch.no_grad()
    def counts(tiles: Sequence[Pixels]) -> np.ndarray:
        model.eval()
        found = np.zeros((classes, classes), np.int64)
        for image, truth in tiles:
            height, width = truth.shape
            padding = (0, -width % STRIDE, 0, -height % STRIDE)
            logits = model(F.pad(standardised(image)[None], padding, "reflect"))[0]
            found += confusion(truth, logits.argmax(0).numpy()[:height, :width], classes)
        return found

    return counts
