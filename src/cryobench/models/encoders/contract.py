"""What a head and the protocols assume of an encoder, and tests that it holds."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from cryobench.config.heads import UPERNET
from cryobench.core.errors import reason_for
from cryobench.models.encoders.declaration import Encoder

SIZE_IF_FREE = 128
# One quarter of a map has clearly moved more than another at this ratio.
LOCALITY_MARGIN = 1.15
QUARTERS = ("top left", "top right", "bottom left", "bottom right")


class Check(NamedTuple):
    """The outcome of one test of an encoder."""

    name: str
    passed: bool
    detail: str


class _BrokenError(Exception):
    pass


def shape_problem(maps: object, batch: int, size: Sequence[int], most_plain: int | None) -> str:
    """Empty if a head can take these maps, which came from inputs of `size`."""
    if not isinstance(maps, list | tuple) or not maps:
        return f"must return a list of feature maps, and returned {type(maps).__name__}"
    if not all(isinstance(m, Tensor) and m.ndim == 4 and len(m) == batch for m in maps):
        found = [tuple(m.shape) if isinstance(m, Tensor) else type(m).__name__ for m in maps]
        return f"must return maps of shape ({batch}, channels, height, width), and returned {found}"
    sizes = [tuple(m.shape[-2:]) for m in maps]
    for height, width in sizes:
        # Rounding moves each side by at most one, unless the channels have been taken for a side.
        if abs(height * size[1] - width * size[0]) > 2 * max(size) or height > size[0]:
            return f"returned a map of {height} x {width} for input of {tuple(size)}: is it NHWC?"
    if any(deeper[0] > finer[0] for finer, deeper in pairwise(sizes)):
        return f"must return its maps from shallow to deep, and returned sizes {sizes}"
    if most_plain and len(set(sizes)) == 1 and len(maps) > most_plain:
        return f"returned {len(maps)} maps of one size; the neck takes at most {most_plain}"
    return ""


def check_contract(form: Encoder, model: nn.Module) -> Iterator[Check]:
    size = form.input_size or SIZE_IF_FREE
    generator = torch.Generator().manual_seed(0)
    images = torch.randn(2, len(form.trial_config().bands), size, size, generator=generator)
    # Unlike the first, so that mixing the two would show.
    images[1] += 1
    checks: dict[str, Callable[[], str]] = {
        "shapes and strides": lambda: _shapes(form, model, images),
        "spatial layout": lambda: _layout(model, images[:1]),
        "determinism when frozen": lambda: _determinism(model, images),
        "gradients when fine-tuned": lambda: _gradients(model, images),
    }
    if form.fitting:
        del checks["gradients when fine-tuned"]
    for name, check in checks.items():
        try:
            yield Check(name, True, check())
        except Exception as error:
            yield Check(
                name, False, str(error) if isinstance(error, _BrokenError) else reason_for(error)
            )
            if name == "shapes and strides":
                return


@torch.no_grad()
def _shapes(form: Encoder, model: nn.Module, images: Tensor) -> str:
    maps, size = model.eval()(images), images.shape[-1]
    most_plain = None if form.is_half_a_unet else UPERNET.most_plain_maps
    if problem := shape_problem(maps, len(images), (size, size), most_plain):
        raise _BrokenError(f"it {problem}")
    if form.taps and len(maps) != len(form.taps):
        raise _BrokenError(f"it declares {len(form.taps)} taps and returns {len(maps)} maps")
    if not all(features.isfinite().all() for features in maps):
        raise _BrokenError("its output is not finite")
    if not (form.fixed_size and form.input_size):
        other = images[..., : size // 2, :]
        if problem := shape_problem(model(other), len(images), other.shape[-2:], most_plain):
            raise _BrokenError(f"it declares no fixed size, but {problem}")
    return ", ".join(
        f"{'x'.join(map(str, m.shape[1:]))} (stride {size / m.shape[-1]:g})" for m in maps
    )


def _quarters(values: Tensor) -> list[Tensor]:
    half = values.shape[-1] // 2
    sides = (slice(None, half), slice(-half, None))
    return [values[..., rows, cols] for rows in sides for cols in sides]


@torch.no_grad()
def _layout(model: nn.Module, image: Tensor) -> str:
    before, unjudged = model.eval()(image), set()
    # Between them, these two move under every flip and rotation.
    for changed in (0, 1):
        altered = image.clone()
        _quarters(altered)[changed].neg_().add_(2)
        for level, (old, new) in enumerate(zip(before, model(altered), strict=True)):
            if old.shape[-1] < 2:
                continue
            moved = [part.mean().item() for part in _quarters((new - old).abs())]
            rival = max((q for q in range(4) if q != changed), key=moved.__getitem__)
            if moved[changed] > LOCALITY_MARGIN * moved[rival]:
                continue
            # Deep layers may mix the whole image, but the first map must still be local.
            if level == 0 or moved[rival] > LOCALITY_MARGIN * moved[changed]:
                raise _BrokenError(
                    f"changing the {QUARTERS[changed]} of the input moves map {level} as much "
                    f"at the {QUARTERS[rival]}: its tokens are transposed, flipped or scrambled"
                )
            unjudged.add(level)
    exceptions = "".join(f"; map {level} is too global to judge" for level in sorted(unjudged))
    return f"the maps change most where the input does{exceptions}"


@torch.no_grad()
def _determinism(model: nn.Module, images: Tensor) -> str:
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    first, second, alone = model.eval()(images), model(images), model(images[1:])
    if not all(map(torch.equal, first, second)):
        raise _BrokenError("two passes in eval mode differ: is a dropout always on?")
    for name, buffer in model.named_buffers():
        if name in buffers and not torch.equal(buffer, buffers[name]):
            raise _BrokenError(f"the buffer {name} changes in eval mode")
    for together, single in zip(first, alone, strict=True):
        if (together[1:] - single).abs().max() > 1e-3 * single.abs().max():
            raise _BrokenError("an image's maps depend on the other images in its batch")
    return "repeatable, and independent of the batch"


def _gradients(model: nn.Module, images: Tensor) -> str:
    images = images.clone().requires_grad_()
    maps = model.train()(images)
    if detached := [level for level, features in enumerate(maps) if not features.requires_grad]:
        raise _BrokenError(f"map {detached[0]} has no gradient: is it detached, or under no_grad?")
    torch.stack(
        [(features * torch.randn_like(features)).sum() for features in maps]
    ).sum().backward()
    reached = [p for p in model.parameters() if p.grad is not None]
    finite = all(p.grad is not None and p.grad.isfinite().all() for p in reached)
    model.zero_grad()
    if images.grad is None or not images.grad.any():
        raise _BrokenError("gradients stop before the first layer, so it could not be fine-tuned")
    if not reached:
        raise _BrokenError("no parameter gets a gradient: is requires_grad off?")
    if not finite:
        raise _BrokenError("some gradients are not finite")
    total = sum(p.numel() for p in model.parameters())
    return f"{sum(p.numel() for p in reached):,} of {total:,} parameters get one"
