"""A running mean of a model's weights, which is steadier than the weights of any one step."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from cryobench.models.segmenter import Segmenter


def add_to_average(average: dict[str, Tensor], model: Segmenter, memory: float) -> None:
    """The newest weights count for one part in `memory`. Batch norm's statistics are included."""
    live = {name: t for name, t in model.learned().items() if t.is_floating_point()}
    if not average:
        average.update({name: values.clone() for name, values in live.items()})
        return
    update = get_ema_multi_avg_fn(1 - 1 / max(memory, 1))
    update([average[name] for name in live], list(live.values()), None)


@contextmanager
def wearing(model: Segmenter, weights: dict[str, Tensor]) -> Iterator[None]:
    """Within the block the model has these weights in place of its own."""
    live = model.learned() if weights else {}
    own = {name: live[name].clone() for name in weights}
    for name, values in weights.items():
        live[name].copy_(values)
    try:
        yield
    finally:
        for name, values in own.items():
            live[name].copy_(values)
