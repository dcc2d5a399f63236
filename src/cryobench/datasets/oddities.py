"""Images and masks that are unlike the rest of their dataset, in a way that suggests a mistake."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from cryobench.core.bands import band_kind
from cryobench.core.diagnostics import Diagnostic
from cryobench.core.text import count
from cryobench.datasets.leaks import SAME_GROUND, Item, copies, places_of

# What is odd is rare, and it takes a few to show what is usual.
MOST_ODD_SHARE, FEWEST_TO_COMPARE = 0.2, 5
# In deviations, which three quarters of the images reach, and as a share of the usual one.
CLEAR_CONTRAST, LOST_CONTRAST = 1.0, 0.25
# A mask that fits can show the opposite contrast, as where ice is warmer than water.
REVERSED = -0.5
# In sides of a pixel. Shorter outlines can be equal by chance.
SHORTEST_OUTLINE = 40
# The share of their ground, or of their size, from which two images show one view.
SAME_VIEW = 0.8
# An area is odd from this factor, and from as many times the usual step between dates.
ODD_FACTOR, ODD_STEPS, DATES_A_SIDE, FEW_PIXELS = 1.5, 4, 3, 10
# Sentinel-2's since 2022, as stored and as reflectance.
OFFSETS = (1000, 0.1)


def odd_masks(classes: Sequence[str], items: Sequence[Item]) -> Iterator[Diagnostic]:
    copied = {later for _, later in copies(items)}
    items = [item for item in items if item.tiles and item not in copied]
    reasons = defaultdict(list)
    for item, why in (*_unfitting(classes, items), *_repeated(items), *_odd_areas(classes, items)):
        reasons[item].append(why)
    if reasons:
        message = (
            f"{count(len(reasons), 'mask')} may belong to another image, or be incomplete. View "
            "each over its image"
        )
        cases = [f"{item} ({'; '.join(why)})" for item, why in reasons.items()]
        yield Diagnostic("odd masks", message, cases=cases)


def _unfitting(classes: Sequence[str], items: Sequence[Item]) -> Iterator[tuple[Item, str]]:
    """Those in which no class stands out from the others as it usually does."""
    shares: dict[Item, dict[str, float]] = defaultdict(dict)
    for index, name in enumerate(classes):
        own = {item: found for item in items if (found := item.measures.contrasts[index])}
        if len(own) < FEWEST_TO_COMPARE:
            continue
        contrasts = np.array(list(own.values()))
        usual = np.median(contrasts, axis=0)
        along = contrasts @ usual / max(usual @ usual, 1e-9)
        if np.quantile(along, 0.25) * np.abs(usual).max() >= CLEAR_CONTRAST:
            for item, share in zip(own, along, strict=True):
                shares[item][name] = share
    for item, by_class in shares.items():
        if len(by_class) > 1 and all(REVERSED < own < LOST_CONTRAST for own in by_class.values()):
            yield item, f"'{[*by_class][-1]}' does not look as it does in the other images"


def _repeated(items: Sequence[Item]) -> Iterator[tuple[Item, str]]:
    """One outline may serve all dates of a place. It is odd on other ground, or if nearly all the
    place's other dates have their own."""
    by_mask = defaultdict(list)
    for item in items:
        if sum(sum(tile.class_edges) for tile in item.tiles) >= 2 * SHORTEST_OUTLINE:
            by_mask[item.measures.drawn].append(item)
    shared = [own for own in by_mask.values() if len(own) > 1]
    if not 0 < len(shared) <= len(by_mask) / 2:
        return
    places, first = places_of(items, SAME_GROUND), dict[str | None, Item]()
    for item in items:
        if not item.source.place:
            places.merge(item, first.setdefault(item.sample.group, item))
    masks, repeats = (Counter(places[own[0]] for own in x) for x in (by_mask.values(), shared))
    for own in shared:
        place, *others = {places[item] for item in own}
        if others or repeats[place] <= MOST_ODD_SHARE * masks[place]:
            for item in own:
                yield item, f"the same mask as {own[item is own[0]].source.name}"


def _odd_areas(classes: Sequence[str], items: Sequence[Item]) -> Iterator[tuple[Item, str]]:
    """Real change lasts, so an area is odd if it is far from the dates on both sides."""
    for dates in _views(items):
        found: dict[Item, str] = {}
        for index, name in list(enumerate(classes))[1:]:
            pixels = [
                sum(t.class_pixels[index] for t in i.tiles) + i.measures.lost[index] for i in dates
            ]
            logs = np.log(np.add(pixels, FEW_PIXELS))
            limit = max(np.log(ODD_FACTOR), ODD_STEPS * np.median(np.abs(np.diff(logs))))
            for n, item in enumerate(dates):
                sides = logs[max(n - DATES_A_SIDE, 0) : n], logs[n + 1 : n + 1 + DATES_A_SIDE]
                off = [logs[n] - np.median(side) for side in sides if len(side)]
                if min(off) > limit or max(off) < -limit:
                    near = round(np.exp(logs[n] - np.mean(off))) - FEW_PIXELS
                    found[item] = f"{pixels[n]:,} px of '{name}', and {near:,} on dates near it"
        yield from found.items()


def _views(items: Sequence[Item]) -> Iterator[list[Item]]:
    """By date, each set of images that show the same ground at the same size."""
    by_size = defaultdict(list)
    for item in items:
        if item.sample.date and (size := item.source.pixel_size()):
            by_size[f"{size[2] ** 0.5:.2g}"].append(item)
    for alike in by_size.values():
        for subset in places_of(alike, SAME_VIEW).subsets():
            usual = np.median([np.prod(item.source.shape) for item in subset])
            own = [i for i in subset if SAME_VIEW < np.prod(i.source.shape) / usual < 1 / SAME_VIEW]
            # Chips of one scene overlap too, and each has its own area.
            days = Counter(item.sample.date for item in own)
            if len(days) >= max(FEWEST_TO_COMPARE, len(own) / 2):
                yield sorted(own, key=lambda item: (item.sample.date, item.key))


def mixed_offsets(bands: Sequence[str], items: Sequence[Item]) -> Iterator[Diagnostic]:
    """Water and shadow are near zero, so an offset shows as a second floor, with a gap below it,
    that is as much higher in every optical band."""
    optical = [index for index, band in enumerate(bands) if band_kind(band) == "optical"]
    items = [item for item in items if item.measures.darkest]
    if len(optical) < 2 or not items:
        return
    darkest = np.array([item.measures.darkest for item in items])[:, optical]
    # It may also have been taken off images that never had it.
    for offset, level in ((offset, level) for offset in OFFSETS for level in (1, 0)):
        floors = darkest.min(axis=1) / offset - level
        low, between, high = (
            np.digitize(floors, [-1.1, -0.45, -0.1, 0.55]) == n for n in (1, 2, 3)
        )
        if not 4 * between.sum() < min(low.sum(), high.sum()):
            continue
        steps = (np.median(darkest[high], axis=0) - np.median(darkest[low], axis=0)) / offset
        if (np.abs(steps - 1) < 0.2).all():
            fewer, way = (low, "lower") if low.sum() < high.sum() else (high, "higher")
            message = (
                f"{fewer.sum():,} of {count(len(items), 'image')} may be {offset:,} {way} than the "
                "rest in every optical band. Sentinel-2 adds such an offset since 2022. Take it "
                "off the higher images"
            )
            yield Diagnostic(
                "band values", message, cases=[str(items[n]) for n in fewer.nonzero()[0]]
            )
