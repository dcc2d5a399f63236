"""An interval and the verdict beside it agree, and both count independent places."""

import json
import re
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from rasterio.transform import from_origin

from benchmarks.coverage import visited
from cryobench.config.protocols import FROZEN
from cryobench.datasets.synthetic import write_raster
from cryobench.experiment.evaluations import SceneCounts
from cryobench.experiment.grid import Cell
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.study import Study
from cryobench.metrics.confusion import scores
from cryobench.report.html.page import _rounded
from cryobench.report.stats.comparisons import Contest, Resampled
from cryobench.report.stats.leaderboard import leaderboards
from cryobench.report.text.findings import _leader
from tests.support.studies import LAKES, rewrite_record


def contest_of(rng, models, seeds, groups, visits):
    """Models that are worse by steps, so that some gaps are at the edge of chance."""
    (counts, _), group = visited(rng, groups, visits, 0.5, False)
    names, results = tuple(map(str, range(len(group)))), []
    for model, seed in np.ndindex(models, seeds):
        share = np.abs(0.01 * model + rng.normal(0, 0.01, groups)[group])
        missed = (share * counts[:, 1, 1]).astype(int)
        own = counts + missed[:, None, None] * np.array([[0, 0], [1, -1]])
        results.append(
            SimpleNamespace(
                cell=Cell("lakes", f"m{model}", FROZEN, seed, called=f"m{model}"),
                folder=f"{model} {seed}",
                evaluation=SimpleNamespace(scenes=SceneCounts(names, own)),
                scores=scores(own.sum(axis=0)),
            )
        )
    data = SimpleNamespace(groups_of=lambda _: group, has_leak=False, few_places="")
    return Contest(
        leaderboards(results)[0], Resampled(results, {"lakes": data}, 200, False, {}), {}
    )


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.integers(0, 2**32),
    st.tuples(st.integers(2, 6), st.integers(1, 3), st.integers(5, 20), st.integers(1, 3)),
)
def test_an_interval_excludes_zero_exactly_when_its_models_are_told_apart(seed, sizes):
    contest = contest_of(np.random.default_rng(seed), *sizes)
    for found in contest.comparisons:
        _, low, high, corrected_p, _ = found.difference
        is_apart = not low <= 0 <= high
        assert (found.told_apart, corrected_p < 0.05) == (is_apart, is_apart)
        assert bool({*contest.letters[found.a]} & {*contest.letters[found.b]}) != is_apart
        assert (found.verdict == "not apart") != is_apart
        for digits in (1, 2):
            printed = re.search(r"interval (\S+) to ([-+.\d]+)", found.in_words(digits))
            assert (float(printed[1]) * float(printed[2]) > 0) == is_apart
        assert (np.prod(_rounded(found)[0][1:]) > 0) == is_apart

    text = " ".join(_leader(contest))
    _, _, close = text.partition("cannot be told apart from")
    for name, low in re.findall(r"leads (m\d) by \S+ \(95 % interval (\S+)", text):
        assert (float(low) <= 0) == (name in close or "could be chance" in text)


def groups_in(study, **declared):
    paths = {key: f"data/places/{{split}}/{key}/*" for key in ("images", "masks")}
    study.change(datasets={"lakes": LAKES | paths | {"bands": ["B4", "B3", "B2"]} | declared})
    study.command("ingest")
    found = Ledger(Study.from_file(study.params)).data("lakes").test_groups
    return sorted(np.bincount(list(found.values())).tolist())


def write_scene(study, split, name, mask, west=None):
    rng = np.random.default_rng(list(f"{split}{name}".encode()))
    image = rng.integers(1, 255, (3, 32, 32), "u1")
    for kind, values in (("images", image), ("masks", mask[None].astype("u1"))):
        path = study.data.with_name("places") / split / kind / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if west is None:
            Image.fromarray(np.moveaxis(values, 0, -1).squeeze()).save(f"{path}.png")
        else:
            place = from_origin(400_000 + west, 3_100_000, 10, 10)
            write_raster(path.with_suffix(".tif"), values, crs="EPSG:32645", transform=place)


def lake_at(row, col):
    return np.hypot(*np.ogrid[-row : 32 - row, -col : 32 - col]) < 9


@pytest.mark.parametrize(
    ("declared", "sizes"),
    [({}, [1, 1, 24]), ({"tags": {"lake": r"^\D+"}}, [2, 24]), ({"scene": r"^\D+"}, [1, 2])],
)
def test_dates_of_one_place_are_one_group_whatever_their_orbit(study, declared, sizes):
    rng = np.random.default_rng(0)
    # Two orbits a third of a scene apart, and two scenes that only touch.
    wests = {f"{'ab'[n % 2]}{n}": 100 * (n % 2) for n in range(24)} | {"c0": 5000, "c1": 5310}
    for name, west in wests.items():
        write_scene(study, "test", name, lake_at(*rng.integers(32, size=2)), west)
    for n in range(4):
        write_scene(study, "train", f"{'wxyz'[n]}0", lake_at(9, 9), 10_000 * (n + 1))
    assert groups_in(study, **declared) == sizes


@pytest.mark.parametrize(("is_one_place", "sizes"), [(True, [6, 6]), (False, [1] * 12)])
def test_names_that_start_alike_are_one_place_only_if_their_labels_are(study, is_one_place, sizes):
    rng = np.random.default_rng(0)
    places = {"imja": (8, 8), "gokyo": (24, 24), "tilicho": (8, 24), "rolpa": (24, 8)}
    for number, (name, centre) in enumerate(places.items()):
        for year in range(2015, 2021):
            mask = lake_at(*(centre if is_one_place else rng.integers(32, size=2)))
            write_scene(study, "test" if number < 2 else "train", f"{name}_{year}", mask)
    assert groups_in(study) == sizes

    # Version 0.1 did not look at the labels, and its manifests must not pass for having done so.
    [path] = study.store.glob("manifests/*.json")
    fields = json.loads(path.read_text())
    del fields["manifest"]["places_by_name"]
    rewrite_record(path, fields)
    said = Ledger(Study.from_file(study.params)).data("lakes").few_places
    assert "12 scenes of 2 places (`cryobench ingest` checks" in said
    assert groups_in(study) == sizes


@pytest.mark.parametrize(
    "form", ["{year}0815_{lake}", "{lake}{year}", "S2_{lake}_{year}", "{sensor}_{lake}{year}"]
)
def test_a_place_may_be_any_word_of_a_name(study, form):
    centres = {"imja": (8, 8), "gokyo": (24, 24), "tilicho": (8, 24), "rolpa": (24, 8)}
    for number, (lake, centre) in enumerate(centres.items()):
        for year in range(2015, 2021):
            sensor = "TSX" if lake == "imja" or (lake, year) == ("gokyo", 2015) else "ERS"
            name = form.format(lake=lake, year=year, sensor=sensor)
            write_scene(study, "test" if number < 3 else "train", name, lake_at(*centre))
    assert groups_in(study) == [6, 6, 6]


def test_centred_lakes_that_lie_apart_are_not_one_place(study):
    for number in range(10):
        split = "test" if number < 6 else "train"
        write_scene(study, split, f"lake_{number}", lake_at(16, 16), 1000 * number)
    assert groups_in(study) == [1] * 6


def test_blocks_of_one_scene_are_one_place(study):
    write_scene(study, "train", "whole", lake_at(16, 16))
    for path in study.data.with_name("places").glob("train/*/*"):
        Image.fromarray(np.repeat(np.repeat(Image.open(path), 8, 0), 8, 1)).save(path)
    assert groups_in(study, split={"folds": 4}) == [16]
