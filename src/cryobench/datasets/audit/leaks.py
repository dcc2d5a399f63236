"""Leaks that show in pixels and names."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from cryobench.datasets.audit.scenes import SPLIT_PAIRS, Item, leak, within
from cryobench.datasets.manifest import Finding, Source
from cryobench.datasets.measures import Measures
from cryobench.metrics.confusion import confusion, scores

# Copying labels by name is a leak once it scores this much, and this far above a constant.
LEAKY_MIOU = 60
LEAKY_GAIN = 20
FEWEST_TO_JUDGE = 5


def copies(items: Sequence[Item]) -> Iterator[Finding]:
    # Blank images are alike without being copies.
    varied = [item for item in items if any(low < high for low, high in item.measures.ranges)]
    for earlier, later in SPLIT_PAIRS:
        upright = {item.measures.upright: item for item in within(varied, earlier)}
        turned = {item.measures.turned: item for item in within(varied, earlier)}
        identical, flipped = [], []
        for item in within(varied, later):
            if (twin := upright.get(item.measures.upright, item)) is not item:
                identical.append(f"{item} = {twin}")
            elif (twin := turned.get(item.measures.turned, item)) is not item:
                flipped.append(f"{item} = {twin}")
        total = len(within(items, later))
        yield from leak("identical", later, total, f"are identical to a {earlier} image", identical)
        what = f"are flipped or rotated copies of a {earlier} image"
        yield from leak("flipped or rotated", later, total, what, flipped)


def shared_names(items: Sequence[Item]) -> Iterator[Finding]:
    """Only scenes and groups that the dataset names: 1.png may be in every folder."""
    for earlier, later in SPLIT_PAIRS:
        before, after = within(items, earlier), within(items, later)
        reported: set[Item] = set()
        for level in ("scene", "group"):
            known = {name: item for item in before if (name := getattr(item.sample, level))}
            shared = {
                item: f"{item} and {other} ({getattr(item.sample, level)})"
                for item in after
                if (other := known.get(getattr(item.sample, level), item)) is not item
                and item not in reported
            }
            reported.update(shared)
            what = f"share a {level} with {earlier}"
            yield from leak(f"shared {level}", later, len(after), what, list(shared.values()))


def lone_scene(items: Sequence[Item]) -> Iterator[Finding]:
    for item in items:
        if {"train", "test"} <= {tile.split for tile in item.tiles}:
            summary = (
                "train and test are neighbouring blocks of one scene, so scores are optimistic "
                "for other places and dates"
            )
            yield Finding(kind="lone scene", summary=summary, cases=[str(item)], taints_scores=True)


def repeated_places(items: Sequence[Item], classes: int) -> Iterator[Finding]:
    """With no groups declared: do names that start alike show one place, again and again?"""
    if any(item.sample.group or item.sample.scene for item in items):
        return
    sketches = defaultdict(list)
    for item in within(items, "train"):
        sketches[prefix(item.source)].append(item)
    test = within(items, "test")
    repeats = [item for item in test if len(sketches.get(prefix(item.source), ())) > 1]
    if len(repeats) < FEWEST_TO_JUDGE:
        return

    usual = {
        name: commonest(np.stack([sketch(item.measures) for item in sketches[name]]), classes)
        for name in {prefix(item.source) for item in repeats}
    }
    truth = np.stack([sketch(item.measures) for item in repeats])
    copied = scores(
        confusion(truth, np.stack([usual[prefix(i.source)] for i in repeats]), classes)
    ).miou
    constant = np.full_like(truth, commonest(truth.ravel(), classes))
    if copied >= max(LEAKY_MIOU, scores(confusion(truth, constant, classes)).miou + LEAKY_GAIN):
        what = (
            "seem to show a place that train shows too. Copying the training labels of files whose "
            f"names start alike scores about {copied:.0f} mIoU without seeing the image. Set "
            "`group` to keep each place in one split"
        )
        cases = [f"{item} and {sketches[prefix(item.source)][0]}" for item in repeats]
        yield from leak("same place", "test", len(test), what, cases)


def prefix(source: Source) -> str:
    return re.split(r"[_\- .]", source.name)[0]


def sketch(measures: Measures) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(measures.sketch), np.uint8)


def votes(labels: np.ndarray, classes: int) -> np.ndarray:
    return np.array([(labels == index).sum(axis=0) for index in range(classes)])


def commonest(labels: np.ndarray, classes: int) -> np.ndarray:
    return votes(labels, classes).argmax(axis=0)
