"""What a reader of a series should know before she believes its trend."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import compress

import numpy as np

from cryobench.core.progress import few
from cryobench.mapping.caveats import percent
from cryobench.mapping.map_files import OBSERVED
from cryobench.mapping.series.areas import AreasThroughTime, AreaTally
from cryobench.mapping.series.cloud import CLOUDY
from cryobench.mapping.series.stack import Stack
from cryobench.mapping.series.termini import Terminus

LONGEST_SEASON_MONTHS = 3


def of_the_ground(stack: Stack, tally: AreaTally, whole: AreasThroughTime) -> Iterator[str]:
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
    if whole.used.sum() < 2:
        yield (
            "the whole area has no trend, since under two dates saw enough of it. Follow smaller "
            "--zones, or lower --min-observed"
        )


def of_the_seasons(stack: Stack, whole: AreasThroughTime) -> Iterator[str]:
    months = {day.month for day in compress(stack.dates, whole.used)}
    spans = (max((month - start) % 12 for month in months) for start in months)
    if min(spans, default=0) > LONGEST_SEASON_MONTHS:
        yield (
            "the dates are of different seasons, and a trend does not tell a season from lasting "
            "change. For that, keep to one part of the year"
        )


def of_cloud(stack: Stack, followed: Mapping[str, AreasThroughTime | Terminus]) -> Iterator[str]:
    """`followed` has each zone and front, by what it is called in a sentence."""

    def where(marks: Sequence[Sequence[bool] | np.ndarray]) -> str:
        dated = zip(stack.dates, np.array(marks).T, strict=True)
        places = ((day, list(compress(followed, own))) for day, own in dated)
        return few([f"{day} ({few(names, 3)})" for day, names in places if names], 10)

    if cloudy := where([[why == CLOUDY for why in own.reasons] for own in followed.values()]):
        yield (
            f"left out as {CLOUDY}: {cloudy}. If the change was real, put a date back with --keep"
        )
    if doubtful := where([own.doubtful for own in followed.values()]):
        yield (
            f"these dates are used, and may show real change or cloud that no mask hid: {doubtful}."
            " The trend is given with and without them. Look at the maps, and --skip or --keep them"
        )
