"""What a reader of a series should know before she believes its trend."""

from collections.abc import Iterator, Sequence
from itertools import compress

import numpy as np

from cryobench.core.labels import NOT_PREDICTED
from cryobench.core.progress import few
from cryobench.mapping.caveats import percent
from cryobench.mapping.map_files import OBSERVED
from cryobench.mapping.series.areas import AreasThroughTime, AreaTally
from cryobench.mapping.series.stack import Stack

LONGEST_SEASON_MONTHS = 3
# A date stands out if this share of it differs from both neighbours, and this many times the usual.
ODD_SHARE, ODD_TIMES = 0.02, 4


def doubts(
    stack: Stack, tally: AreaTally, whole: AreasThroughTime, thumbnails: Sequence[np.ndarray]
) -> Iterator[str]:
    if (share := tally.compared / (tally.ever_seen or 1)) < 0.999:
        yield (
            f"the maps cover different ground. The whole area is the {percent(share)} of it that "
            "the maps of most dates share"
        )
    tagged = [float(own[0].tags.get(OBSERVED, 1)) for own in stack.files]
    if (whole.observed > np.add(tagged, 0.02)).any():
        yield (
            "`observed` is a share of the ground that is compared, which leaves out what no date "
            "saw. So it is higher than in areas.csv"
        )
    if len(dates := list(compress(stack.dates, whole.used))) < 2:
        yield (
            "the whole area has no trend, since under two dates saw enough of it. Follow smaller "
            "--zones, or lower --min-observed"
        )
        return
    months = {day.month for day in dates}
    span = min(max((month - start) % 12 for month in months) for start in months)
    if span > LONGEST_SEASON_MONTHS:
        yield (
            "the dates are of different seasons, and a trend does not tell a season from lasting "
            "change. For that, keep to one part of the year"
        )
    shares = _passing_changes(list(compress(thumbnails, whole.used)))
    usual = np.quantile(shares, 0.5, method="lower") if len(shares) > 1 else 0
    dated, most = zip(dates[1:], shares, strict=False), max(ODD_SHARE, ODD_TIMES * float(usual))
    if odd := [f"{day} ({percent(share)})" for day, share in dated if share > most]:
        yield (
            f"much of the ground has another class than both before and after on {few(odd)}. If "
            "that is fresh snow, or cloud that no mask hid, leave the date out with --skip"
        )


def _passing_changes(maps: Sequence[np.ndarray]) -> list[float]:
    """For each but the first and the last: the share that differs from neighbours which agree."""
    found = []
    for before, own, after in zip(maps, maps[1:], maps[2:], strict=False):
        is_seen = np.max([before, own, after], axis=0) != NOT_PREDICTED
        found.append(
            float(np.sum(is_seen & (before == after) & (own != after)) / max(is_seen.sum(), 1))
        )
    return found
