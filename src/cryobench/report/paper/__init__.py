"""The scores that Cryo-Bench published. Each row of the CSV files names its source."""

import csv
import re
from importlib.resources import files
from typing import NamedTuple


class PublishedTable(NamedTuple):
    """`scores` are by our names for the encoder and the dataset."""

    title: str
    protocol: str
    scores: dict[str, dict[str, float]]

    @property
    def datasets(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.scores.values() for name in row))


def _our_name(name: str) -> str:
    return "unet" if name == "U-Net" else re.sub(r"\W", "_", name.lower())


def _read(name: str, title: str, protocol: str) -> PublishedTable:
    table = PublishedTable(title, protocol, {})
    for row in csv.DictReader((files(__name__) / f"{name}.csv").read_text("utf-8").splitlines()):
        scores = table.scores.setdefault(_our_name(row["encoder"]), {})
        scores[_our_name(row["dataset"])] = float(row["miou"])
    return table


def published_tables() -> dict[str, PublishedTable]:
    described = {
        "v5_frozen": ("Frozen, as published in version 5", "frozen"),
        "v5_finetune_lr_partial": ("Rate search, as published in version 5 (in part)", "lr_search"),
        "v1_frozen": ("Frozen, as published in version 1", "frozen"),
    }
    return {name: _read(name, *description) for name, description in described.items()}
