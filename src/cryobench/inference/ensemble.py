"""Several opinions of each window, averaged: of its flips and turns, and of several models."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import product

import numpy as np
import torch
from torch import Tensor

from cryobench.core.labels import Pixels
from cryobench.inference.windows import Corner, Predictor


class Ensemble(Predictor):
    """Gives the log of the mean probability, so that no overconfident opinion rules the others.

    The members have one window and one arithmetic, and may each standardise in their own way.
    """

    def __init__(self, members: Sequence[Predictor], flips: bool) -> None:
        first = members[0]
        super().__init__(first.model, first.inputs, first.batch_size, first.arithmetic)
        self.members, self.flips = members, flips
        height, width = first.inputs.window
        axes: list[list[int]] = [[], [-1], [-2], [-2, -1]] if flips else [[]]
        self._views = list(product(axes, [False, True] if flips and height == width else [False]))

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        with ExitStack() as stack:
            for member in self.members:
                stack.enter_context(member.model.inference())
            yield

    def _images(self, crops: Sequence[tuple[Pixels, Corner]]) -> np.ndarray:
        """The members' inputs, one after another along the channels."""
        return np.concatenate([member.inputs.batch(crops).image for member in self.members], 1)

    def _run(self, maps: Sequence[Tensor], pixels: Tensor) -> tuple[Sequence[Tensor], Tensor]:
        total = None
        for member, own in zip(self.members, pixels.chunk(len(self.members), 1), strict=True):
            for axes, transposes in self._views:
                seen = own.flip(axes).mT if transposes else own.flip(axes)
                found = member.model(seen.contiguous()).log_softmax(dim=1)
                opinion = (found.mT if transposes else found).flip(axes)
                total = opinion if total is None else torch.logaddexp(total, opinion)
        assert total is not None
        return [], total.log_softmax(dim=1)


def together(members: Sequence[Predictor], flips: bool) -> Predictor:
    return Ensemble(members, flips) if flips or len(members) > 1 else members[0]
