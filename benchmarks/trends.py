"""How often a trend's 95 % interval holds the true rate, and how often cloud is found or imagined.

python benchmarks/trends.py

The series are synthetic. Each changes by 1 in all, and the true rate is the slope of the line
through its values without their errors, with each date at its season's mean from three seasons up.
"""

import time
from collections.abc import Callable

import numpy as np
from scipy import special

from cryobench.analysis.timeseries.areas import LEAST_CLOUD_SHARE
from cryobench.analysis.timeseries.cloud import Screen
from cryobench.cli.output import print_table
from cryobench.metrics.trends import DAYS_A_YEAR, NEW_YEAR, trends

CALENDARS, TRIALS, AUGUST = 20, 200, 213
RNG = np.random.default_rng(2718)
SHAPES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "straight": lambda x: x,
    "exponential": lambda x: (1 - 0.2**x) / 0.8,
    "quadratic": lambda x: x**2,
    "logistic": lambda x: special.expit(9 * (x - 0.45)),
    "flat, then rising": lambda x: 2 * np.maximum(x - 0.5, 0),
    "step": lambda x: 1.0 * (x > 0.55),
}
# The share of the variance that a season has in common, and the correlation from date to date.
ERRORS = {
    "independent": (0, 0),
    "season 50 %": (0.5, 0),
    "season 90 %": (0.9, 0),
    "correlated 0.5": (0, 0.5),
    "correlated 0.8": (0, 0.8),
}
# Gives the days, and the number of each one's season.
Calendar = Callable[[], tuple[np.ndarray, np.ndarray]]


def seasons(count: int, dates: int = 1, years: int = 0, middle: int = AUGUST) -> Calendar:
    """Some dates within 90 days, in each of `count` years out of `years`."""

    def calendar() -> tuple[np.ndarray, np.ndarray]:
        chosen = np.sort(RNG.choice(years or count, count, replace=False))
        within = [np.sort(RNG.choice(90, dates, replace=False)) - 45 for _ in chosen]
        days = NEW_YEAR + middle + np.round(DAYS_A_YEAR * chosen[:, None]) + within
        return days.ravel(), np.arange(count).repeat(dates)

    return calendar


def all_year(dates: int, years: int) -> Calendar:
    def calendar() -> tuple[np.ndarray, np.ndarray]:
        days = np.sort(RNG.choice(365 * years, dates, replace=False))
        return NEW_YEAR + days.astype(float), (days // DAYS_A_YEAR).astype(int)

    return calendar


DATES = {
    **{f"{n} years": seasons(n) for n in (5, 6, 10, 20, 60)},
    **{f"{n} of {3 * n} years": seasons(n, years=3 * n) for n in (5, 10)},
    **{f"{n} summers of {k}": seasons(n, k) for n, k in ((1, 6), (2, 3), (3, 2), (4, 3), (10, 4))},
    "4 of 4, over New Year": seasons(4, 4, middle=0),
    "36 through 3 years": all_year(36, 3),
}


def simulated(dates: Calendar, shape: str, errors: str, size: float) -> np.ndarray:
    """The percentages that hold the true rate, that leave out zero, and that are called bent."""
    (shared, memory), outcomes = ERRORS[errors], []
    for _ in range(CALENDARS):
        days, season = dates()
        noise = RNG.normal(size=(TRIALS, len(days)))
        for n in range(1, len(days)):
            noise[:, n] = memory * noise[:, n - 1] + np.sqrt(1 - memory**2) * noise[:, n]
        common = RNG.normal(size=(TRIALS, season[-1] + 1))[:, season]
        truth = SHAPES[shape]((days - days[0]) / np.ptp(days))
        values = truth + size * (np.sqrt(1 - shared) * noise + np.sqrt(shared) * common)
        middles = (np.bincount(season, days) / np.bincount(season).clip(1))[season]
        rate = np.polyfit((middles if len(set(season)) > 2 else days) / DAYS_A_YEAR, truth, 1)[0]
        found = np.array([(*own.rate[1:3], own.is_bent) for own in trends(days, values) if own])
        low, high, is_bent = found.T
        outcomes.append([(low <= rate) & (rate <= high), low > 0, is_bent])
    return 100 * np.mean(outcomes, axis=(0, 2))


def of_coverage(dates: Calendar, errors: str) -> str:
    sized = [(shape, size) for shape in list(SHAPES)[1:] for size in (0.02, 0.1)]
    bent = min(simulated(dates, shape, errors, size)[0] for shape, size in sized)
    return f"{simulated(dates, 'straight', errors, 0.1)[0]:.1f} / {bent:.1f}"


def of_words(dates: Calendar, shape: str) -> str:
    _, told, bent = simulated(dates, shape, "independent", 0.02)
    return f"{told:.0f} / {bent:.0f}"


def of_melt(count: int, last: float, shared: float) -> str:
    """A lake that falls by 10 % through each summer's three dates, mapped to within 2 %."""
    shrinks = []
    for _ in range(CALENDARS):
        days, season = seasons(count, 3)()
        truth = np.outer(np.geomspace(1, last, count), [1, 0.95, 0.9]).ravel()
        errors = RNG.normal(1, 0.02, (TRIALS, len(days)))
        errors += RNG.normal(0, shared, (TRIALS, count))[:, season]
        shrinks += [(own.rate.high or 0) < 0 for own in trends(days, truth * errors) if own]
    return f"{100 * np.mean(shrinks):.0f}"


def of_cloud(count: int, shape: str) -> str:
    """A lake that doubles, mapped to within 3 %. Cloud hides half of it on a date in between."""
    days, trials = seasons(count)()[0], CALENDARS * TRIALS
    truth = 1 + SHAPES.get(shape, np.zeros_like)((days - days[0]) / np.ptp(days))
    values = truth * RNG.normal(1, 0.03, (trials, count))
    screen = Screen(days, np.zeros(count, bool))
    least = np.full(trials, LEAST_CLOUD_SHARE * np.median(truth))
    imagined = screen(values, least).cloudy.mean()
    values[clouded := (np.arange(trials), RNG.integers(1, count - 1, trials))] /= 2
    return f"{100 * screen(values, least).cloudy[clouded].mean():.0f} / {100 * imagined:.2f}"


def main() -> None:
    rows = [[name, *(of_coverage(own, kind) for kind in ERRORS)] for name, own in DATES.items()]
    print_table("Coverage, %: straight / the worst bend", ["dates", *ERRORS], rows)
    rows = [[name, *(of_words(own, shape) for shape in SHAPES)] for name, own in DATES.items()]
    print_table("With errors of 2 %: said to grow / to be bent, %", ["dates", *SHAPES], rows)
    lakes = {"halves": (0.5, 0), "no change": (1, 0), "no change, summers err by 10 %": (1, 0.1)}
    rows = [[str(n), *(of_melt(n, *own) for own in lakes.values())] for n in (2, 3, 4, 6)]
    print_table("With melt in each summer: said to shrink, %", ["summers", *lakes], rows)
    shapes = ["no change", "straight", "exponential", "step"]
    rows = [[str(n), *(of_cloud(n, shape) for shape in shapes)] for n in (5, 8, 12, 24)]
    print_table("Left out, %: of cloudy dates / of clear ones", ["dates", *shapes], rows)
    days, values = seasons(20)()[0], RNG.normal(size=(100_000, 20))
    start = time.process_time()
    trends(days, values)
    print(f"100,000 trends of 20 dates: {time.process_time() - start:.1f} s")


if __name__ == "__main__":
    main()
