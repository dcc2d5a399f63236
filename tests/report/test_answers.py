"""The answer at the top of the report, on studies whose records are set by hand."""

import json
import re
import shlex
import shutil
import zipfile
from html import unescape

import numpy as np
import pytest
import rasterio
from PIL import Image

import cryobench
from cryobench.datasets.synthetic import write_lakes, write_raster
from cryobench.evaluation.metrics import AREA_BIAS, MeasureId
from cryobench.experiment.evaluations import EvaluationRecord, MeasuresRecord, SceneCounts
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.study import Study
from cryobench.inference.records import Profile
from cryobench.metrics.confusion import scores
from cryobench.report.html.examples import examples
from cryobench.report.stats.analysis import Analysis
from cryobench.storage.folder import FolderStore
from cryobench.training.records import Validation
from tests.support.scoring import evaluate
from tests.support.studies import BACKBONE, LAKES, TinyStudy, run_cli


@pytest.fixture(scope="module")
def _pair(tmp_path_factory):
    study = TinyStudy.create(tmp_path_factory.mktemp("pair") / "study")
    write_lakes(study.data.with_name("more"), {"train": 8, "val": 2, "test": 6}, side=48)
    paths = {key: LAKES[key].replace("lakes", "more") for key in ("images", "masks")}
    study.change(datasets={"lakes": LAKES | paths})
    study.add_backbone()
    evaluate(study)
    return study


@pytest.fixture
def pair(_pair, tmp_path):
    """A U-Net and a backbone, with six test scenes."""
    return _pair.copied_to(tmp_path / "study")


def missing(counts, share):
    """The counts of a model that misses this share of the lakes, and makes no other error."""
    land, lake = np.moveaxis(np.sum(counts, axis=-1), -1, 0)
    missed = np.rint(share * lake).astype(int)
    return np.stack([np.stack([land, 0 * land], -1), np.stack([missed, lake - missed], -1)], -2)


def set_records(study, encoder, validation=None, test=None, cost=None, lakes_found=None):
    store = FolderStore(study.store)
    [result] = (result for result in study.results() if result.cell.encoder == encoder)
    job = result.chosen
    if validation is not None:
        counts = missing(job.record.history.best.counts, validation).tolist()
        only = Validation(epoch=6, miou=scores(counts).miou, counts=counts)
        history = job.record.history.model_copy(update={"validations": [only]})
        store.write(job.record_file, job.record.model_copy(update={"history": history}))
    if test is not None:
        own = result.evaluation.scenes
        scenes = SceneCounts(own.names, missing(own.counts, np.array(test)))
        record = EvaluationRecord(**dict(result.evaluation) | {"scenes": scenes})
        store.write(f"{result.folder}/evaluation.json", record)
    if cost:
        profile = Profile(multiply_adds=int(cost * 1e6), seconds=cost / 1000, peak_bytes=1)
        store.write(job.profile_file("cpu"), profile)
    if lakes_found is not None:
        record = store.read(result.measures_file, MeasuresRecord)
        first, nothing = [1900, 0, 0, 20, lakes_found, *[0] * 7], [0] * 12
        record.scenes.lakes = [first, *[nothing] * (len(record.scenes.names) - 1)]
        store.write(result.measures_file, record)


def answer(study):
    return "\n".join(cryobench.read_results(study.params).answers["lakes"])


def commands_in(text):
    return [shlex.split(line)[1:] for line in text.splitlines() if "    cryobench " in line]


@pytest.mark.parametrize(
    ("unet", "backbone", "verdict"),
    [
        (0.1, 0.5, "A clear lead"),
        ([0.1, 0.3] * 3, [0.3, 0.1] * 3, "cannot tell it apart from test_resnet, frozen"),
        (0.5, 0.1, "In doubt: the test clearly favours test_resnet, frozen"),
        (1, 0.1, "U-Net, is not fit for use"),
    ],
)
def test_the_test_says_how_sure_and_never_chooses(pair, unet, backbone, verdict):
    set_records(pair, "unet", validation=0.1, test=unet)
    set_records(pair, BACKBONE, validation=0.3, test=backbone)
    found = answer(pair)
    assert verdict in found
    assert commands_in(found)[0][4:7] == ["--encoder", "unet", "-o"]


def reported(study):
    """All that states a verdict: the terminal, the page without its scripts, and the files."""
    out, folder = study.command("aggregate").out, study.store / "report"
    texts = [path.read_text() for path in folder.rglob("*") if path.suffix]
    return unescape(re.sub("(?s)<script>.*?</script>", "", "\n".join([out, *texts])))


def with_a_wide_gap(study, **declared):
    settings = json.loads(study.params.read_text())["datasets"]["lakes"]
    study.change(datasets={"lakes": settings | declared})
    evaluate(study)
    set_records(study, "unet", validation=0.1, test=0.1, cost=10)
    set_records(study, BACKBONE, validation=0.11, test=0.5, cost=2)


CLAIMS = "clear lead", "can be told apart.", "clearly", "is clear", "cannot be told", ",ahead,"


def test_scenes_of_two_places_speak_for_those_only(pair):
    with_a_wide_gap(pair)
    assert "A clear lead" in reported(pair)
    [apart, _] = pair.table("comparisons.csv")
    assert (apart["told_apart"], apart["verdict"]) == ("True", "ahead")

    # The six test scenes become three dates each of two lakes.
    for kind in ("images", "masks"):
        for number, path in enumerate(sorted(pair.data.with_name("more").glob(f"test/{kind}/*"))):
            path.rename(path.with_name(f"{'ab'[number // 3]}-{path.name}"))
    with_a_wide_gap(pair, group="^[^-]+")
    text = reported(pair)
    assert [claim for claim in CLAIMS if claim in text] == []
    assert "For these places only: the test is 6 scenes of 2 places" in answer(pair)
    [row, _] = pair.table("comparisons.csv")
    assert [row[name] for name in ("low", "high", "p", "told_apart")] == [""] * 4
    assert (row["scenes_low"], row["verdict"]) == (apart["scenes_low"], "for these places only")
    assert f"independent: {float(row['scenes_low']):+.2f} to" in text
    assert {row["low"] for row in pair.table("measures.csv")} == {""}
    assert pair.table()[0]["test_groups"] == "2"


def test_a_leak_withholds_every_verdict(pair):
    for kind in ("images", "masks"):
        known, new = (
            min(pair.data.with_name("more").glob(f"{s}/{kind}/*")) for s in ("train", "test")
        )
        shutil.copy(known, new)
    with_a_wide_gap(pair)
    text = reported(pair)
    assert [claim for claim in CLAIMS if claim in text] == []
    assert "no difference on lakes was tested for significance" in text
    found = cryobench.read_results(pair.params)
    assert "No verdict: the audit found a leak" in "".join(found.answers["lakes"])
    assert "The verdict is withheld" in "".join(found.findings["frozen"])
    for row in found.comparisons:
        assert [row[name] for name in ("low", "high", "p", "corrected_p", "told_apart")] == [
            None
        ] * 5
    assert {row["group"] for row in pair.table("tables/leaderboard-frozen.csv")} == {""}


def test_a_change_of_the_data_is_noted_beside_every_score(pair):
    first, second, *_ = sorted(pair.data.with_name("more").glob("test/masks/*"))
    with rasterio.open(first, "r+") as file, rasterio.open(second) as other:
        file.write(other.read())
    pair.command("aggregate")
    names = "results", "comparisons", "classes", "measures", "tables/lakes-models"
    for name in (*names, "tables/leaderboard-frozen", "tables/lakes-area-bias"):
        for row in pair.table(f"{name}.csv"):
            assert "has changed since" in row.get("data_warnings", row["warnings"]), name
    assert "has changed" in (pair.store / "report/figures/forest-frozen.svg").read_text()


def test_area_bias_is_the_lakes_and_ranks_as_it_is_shown(pair):
    set_records(pair, "unet", validation=0.1)
    set_records(pair, BACKBONE, validation=0.3)
    [result, _], store = pair.results(), FolderStore(pair.store)
    own = result.evaluation.scenes
    # The background is 100 % off, but it is not what is asked for.
    counts = missing(own.counts, 0)
    counts[:, 0] = counts[:, 0, ::-1]
    scenes = SceneCounts(own.names, counts)
    store.write(
        f"{result.folder}/evaluation.json", result.evaluation.model_copy(update={"scenes": scenes})
    )
    land, lake = counts.sum(axis=(0, 2))
    assert f"area bias {100 * land / lake:+.1f} % for lake" in answer(pair)
    measures = Analysis(Ledger(Study.from_file(pair.params))).measures(result)
    shown = measures[MeasureId("area_bias_percent", "lake")].value
    assert AREA_BIAS.rank(measures, result.data) == pytest.approx((shown,))
    pair.command("aggregate")
    assert not any("land" in name for name in pair.table("tables/lakes-area-bias.csv")[0])


def test_each_model_is_shown_on_its_own_worst_scene(pair):
    set_records(pair, "unet", validation=0.1, test=[0.9, 0, 0, 0, 0, 0.1])
    set_records(pair, BACKBONE, validation=0.3, test=[0, 0, 0.1, 0, 0.9, 0])
    analysis = Analysis(Ledger(Study.from_file(pair.params)))
    [worst] = (own for own in examples(analysis, "lakes") if own.standing == "The worst scene")
    names = analysis.resampled.scenes["lakes"]
    assert [view.tile for view in worst.models.values()] == [names[0], names[4]]


@pytest.mark.parametrize(
    ("validation", "cost", "test", "said"),
    [
        (0.11, 2, [0.3, 0.1] * 3, "needs 20 % of the arithmetic"),
        (0.11, 2, 0.7, "On test, though, it is clearly behind"),
        (0.11, 9, 0.2, ""),
        (0.3, 2, 0.2, ""),
    ],
)
def test_a_cheaper_model_must_be_as_good_on_validation(pair, validation, cost, test, said):
    set_records(pair, "unet", validation=0.1, test=[0.1, 0.3] * 3, cost=10)
    set_records(pair, BACKBONE, validation, test, cost)
    found = answer(pair)
    assert ("Cheaper: test_resnet, frozen" in found) == bool(said)
    assert said in found


def test_a_field_measure_that_disagrees_is_named_and_the_times_are_right(pair):
    set_records(pair, "unet", validation=0.1, test=0.2, cost=10, lakes_found=10)
    set_records(pair, BACKBONE, validation=0.3, test=0.2, lakes_found=10)
    assert "disagree" not in answer(pair)
    set_records(pair, BACKBONE, lakes_found=15)
    pair.command("aggregate")
    page = unescape((pair.store / "report/index.html").read_text())
    size = "of 20 lakes of 0.01 km2 or more"
    assert re.search(rf"test_resnet, frozen \(mIoU .*\) has 75 % {size} against 50 % {size}", page)
    assert "finds 50 % of the 20 lakes of 0.01 km2 or more" in answer(pair)
    assert "Validation's mIoU and the test's share of lakes found disagree" in page
    assert "--by lakes_found" in page
    set_records(pair, BACKBONE, test=0.3)
    assert "    mIoU and share of lakes found disagree" in answer(pair)
    masks = pair.data.with_name("more") / "test/masks"
    out = pair.command("score", "--dataset", "lakes", "--name", "tool", "--predictions", masks).out
    assert "The masks entered as tool score higher on test: 100.0" in out
    assert "every other trained model" in out
    assert re.search(r"tool \(masks\) +100.0", out)
    assert "tool score 100.00, and come 1st of 3" in (pair.store / "report/index.html").read_text()
    [row] = (row for row in pair.table("tables/lakes-models.csv") if row["encoder"] == "unet")
    # 100 km2 are a million pixels of 10 m, and a window of 32 x 32 takes 10 ms.
    assert float(row["time to map 100 km2"]) == pytest.approx(1e6 / 32**2 * 0.01)
    [cell, *_] = cryobench.read_results(pair.params).cells
    record = json.loads((pair.store / cell["training"] / "training.json").read_text())
    assert float(row["time to train"]) == cell["train_seconds"] == record["history"]["seconds"] > 0


def test_a_caution_names_its_model_marks_its_score_and_appears_once(pair):
    [result, _], store = pair.results(), FolderStore(pair.store)
    own = result.evaluation.scenes
    # Everything is swapped, which is worse than any constant.
    scenes = SceneCounts(own.names, missing(own.counts, 0)[..., ::-1])
    store.write(
        f"{result.folder}/evaluation.json", result.evaluation.model_copy(update={"scenes": scenes})
    )
    out = pair.command("aggregate").out
    caution = "† U-Net on lakes: scores no better than answering with one class"
    for name in ("index.html", "tables/leaderboard-frozen.md"):
        text = (pair.store / "report" / name).read_text()
        assert (text.count(caution), text.count("no better than"), "†0.00" in text) == (1, 1, True)
    assert out.count("no better than") == 1
    latex = (pair.store / "report/tables/leaderboard-frozen.tex").read_text()
    [caption] = (line for line in latex.splitlines() if line.startswith(r"\caption"))
    assert caution.replace("†", r"\dag{}") in caption
    assert "recipe paper" not in caption
    assert "changed by train.epochs: 6" in caption
    assert pair.table("tables/leaderboard-frozen.csv")[1]["lakes note"] == "†"


def test_the_baseline_is_the_best_constant_on_test(study):
    for path in study.data.glob("test/masks/*"):
        write_raster(
            path.with_suffix(".png"), (np.arange(48 * 48).reshape(1, 48, 48) >= 576).astype("u1")
        )
        path.unlink()
    study.change(datasets={"lakes": LAKES | {"masks": "data/lakes/{split}/masks/*"}})
    study.run()
    # Training is mostly land, and three quarters of the test are lake.
    assert float(study.table()[0]["baseline_miou"]) == 75 / 2


def test_advice_follows_from_the_trainings(finished):
    page, rows = unescape((finished.store / "report/index.html").read_text()), finished.table()
    epochs = {row["training"]: row["best_epoch"] for row in rows}
    assert (
        f"was the best in {sum(e == '6' for e in epochs.values())} of {len(epochs)} trainings"
        in page
    )
    assert {row["lr"] for row in rows if row["protocol"] == "lr_search"} == {"0.01"}
    assert "the highest learning rate, 0.01, won every time" in page
    for change in ("train.epochs=12", "lr_search.rates=[0.01,0.001,0.03]", "grid.seeds=[0,1,2]"):
        assert f'--set "{change}"' in page
        assert finished.plan("--set", change)["cells"]["left"] > 0


def in_band_files(study):
    for path in study.data.glob("*/images/*.tif"):
        with rasterio.open(path) as file:
            values, place = file.read(), {"crs": file.crs, "transform": file.transform}
        for name, band in zip(LAKES["bands"], values, strict=True):
            write_raster(
                path.parent.with_name("bands") / f"{path.stem}_{name}.tif", band[None], **place
            )
        write_raster(
            path.parent.with_name("clouds") / path.name, np.eye(48, dtype="u1")[None], **place
        )
    return {
        "images": "data/lakes/{split}/bands/{stem}_{band}.tif",
        "cloud_masks": "data/lakes/{split}/clouds/{stem}.tif",
    }


def in_stacks(study):
    for folder in study.data.glob("*/*"):
        scenes = []
        for path in sorted(folder.iterdir()):
            with rasterio.open(path) as file:
                scenes.append(file.read().squeeze())
        np.save(folder / f"{folder.parent.name}.npy", np.stack(scenes))
    return {key: LAKES[key].replace(".tif", ".npy") for key in ("images", "masks")}


@pytest.mark.parametrize("layout", [lambda _: {}, in_band_files, in_stacks])
def test_the_commands_give_the_model_and_the_map_that_were_scored(tmp_path, monkeypatch, layout):
    monkeypatch.chdir(tmp_path)
    study = TinyStudy.create(tmp_path / "-it's $(mine)")
    settings = json.loads(study.params.read_text())
    settings["datasets"] = {"my lakes (1)": LAKES | layout(study)}
    settings["grid"]["datasets"] = ["my lakes (1)"]
    study.params.write_text(json.dumps(settings))
    out = run_cli("run", f"./{study.folder.name}/params.yaml", "--set", "grid.seeds=[3, 4]").out
    assert "cryobench predict" in "".join(out.splitlines()[-5:])
    export, predict = commands_in(out)
    for words in (export, predict):
        assert shlex.join(words) in unescape((study.store / "report/index.html").read_text())
        assert run_cli(*words).status == 0
    model, best = tmp_path / export[-1], max(study.table(), key=lambda row: float(row["val_miou"]))
    assert json.loads((model / "model.json").read_text())["scores"]["test_miou"] == float(
        best["miou"]
    )
    assert f"\ncryobench {shlex.join(predict)}\n" in (model / "README.md").read_text()
    maps = sorted(tmp_path.glob("maps-*/*.tif"))
    assert len(maps) == (3 if layout is in_stacks else 1)
    with zipfile.ZipFile(next((study.store / best["evaluation"]).glob("*.zip"))) as archive:
        for made in maps:
            with rasterio.open(made) as file:
                scored = np.asarray(
                    Image.open(archive.open(f"{made.stem.removesuffix('_B2')}.png"))
                )
                np.testing.assert_array_equal(file.read(1), scored)
