"""Seeded synthetic scenes for the demo and the tests. They are no measure of a model's worth."""

from cryobench.datasets.synthetic.fronts import write_fronts
from cryobench.datasets.synthetic.lakes import write_lakes

__all__ = ["write_fronts", "write_lakes"]
