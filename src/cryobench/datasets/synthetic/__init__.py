"""Seeded synthetic scenes for the demo and the tests. They are no measure of a model's worth."""

from pathlib import Path

from cryobench.datasets.synthetic.fronts import write_fronts
from cryobench.datasets.synthetic.lakes import write_lakes

__all__ = ["write_demo_data", "write_fronts", "write_lakes"]


def write_demo_data(folder: Path) -> None:
    """The repository's data.dvc pins exactly these bytes."""
    write_lakes(folder / "synthetic_lakes")
    write_fronts(folder / "synthetic_fronts")
