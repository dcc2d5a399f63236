"""The audit's view of a dataset: each sample, with its measures and the splits it ended in."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cryobench.datasets.declaration import Sample, Split
from cryobench.datasets.inspection import Inspection
from cryobench.datasets.manifest import Finding, Source, Tile
from cryobench.datasets.measures import Measures

# The later split of each pair must be new to the earlier one.
SPLIT_PAIRS: tuple[tuple[Split, Split], ...] = (
    ("train", "test"),
    ("val", "test"),
    ("train", "val"),
)


@dataclass(frozen=True, eq=False)
class Item:
    sample: Sample
    source: Source
    measures: Measures
    tiles: list[Tile]

    def __str__(self) -> str:
        is_frame = (
            self.source.file.lower().endswith(".npy") and self.source.name not in self.source.file
        )
        return f"{self.source.file} ({self.source.name})" if is_frame else self.source.file


def audited(
    samples: Sequence[Sample], inspections: Sequence[Inspection], tiles: Sequence[Tile]
) -> list[Item]:
    by_sample = defaultdict(list)
    for tile in tiles:
        by_sample[tile.found_in, tile.sample].append(tile)
    return [
        Item(sample, found.source, found.measures, by_sample[sample.split, sample.name])
        for sample, found in zip(samples, inspections, strict=True)
    ]


def within(items: Sequence[Item], split: Split) -> list[Item]:
    return [item for item in items if any(tile.split == split for tile in item.tiles)]


def leak(kind: str, split: Split, total: int, what: str, cases: list[str]) -> Iterator[Finding]:
    """Nothing if there are no cases."""
    if cases:
        summary = f"leak: {len(cases):,} of {total:,} {split} images {what}"
        yield Finding(kind=kind, summary=summary, cases=cases, taints_scores=split == "test")
