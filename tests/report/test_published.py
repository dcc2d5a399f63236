import csv
import json
from dataclasses import replace

import pytest

from cryobench.datasets.builtin import BUILT_IN
from cryobench.experiment import jobs
from cryobench.models.spec import EncoderSpec
from cryobench.report.text.published import as_published, published_tables
from tests.fakes import publishers
from tests.support.studies import TinyStudy


def test_the_published_cells_give_the_published_averages_and_ranks(cli):
    table = as_published("v5", published_tables()["v5_frozen"])
    assert (len(table.rows), len(table.columns)) == (15, 9)
    first, second = ([row[0], *row[-2:]] for row in table.rows[:2])
    assert first == pytest.approx(["unet", 69.31, 2.67], abs=0.01)
    assert second == pytest.approx(["terramind", 67.86, 3.17], abs=0.01)
    assert "67.86" in cli("list", "published").out


@pytest.fixture
def entered(tmp_path, monkeypatch):
    """The paper's settings, on a stand-in that passes for the whole of GSDD."""
    publishers.gsdd(tmp_path / "data" / "gsdd")
    monkeypatch.setitem(BUILT_IN, "gsdd", replace(BUILT_IN["gsdd"], published_samples=7))
    shorter, narrower, usual = {"epochs": 1}, {"width": 2}, jobs.optimisation_spec
    monkeypatch.setattr(
        jobs, "optimisation_spec", lambda *a, **k: usual(*a, **k).model_copy(update=shorter)
    )
    monkeypatch.setattr(jobs, "EncoderSpec", lambda **own: EncoderSpec(**own | narrower))
    study = TinyStudy(tmp_path)
    study.params.write_text(json.dumps({"grid": {"datasets": ["gsdd"], "encoders": ["unet"]}}))
    return study


def test_ours_stand_beside_them_under_the_papers_settings(entered):
    entered.run()
    with (entered.store / "report/tables/beside-published.csv").open() as file:
        [row] = csv.DictReader(file)
    assert (row["this study"], row["published"]) == (entered.table()[0]["miou"], "73.89")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("recipe=fair", "The recipe is fair"),
        ("train.lr=0.01", "it changes train.lr"),
        ("rules.skip_absent_classes=true", "it changes rules.skip_absent_classes"),
        (None, "it has 6 images of 7"),
    ],
)
def test_and_not_otherwise(entered, change, reason):
    if change is None:
        next((entered.folder / "data").rglob("train/image/*.tif")).unlink()
        next((entered.folder / "data").rglob("train/mask/*.tif")).unlink()
    entered.run(*(["--set", change] if change else []))
    page = (entered.store / "report/index.html").read_text()
    assert reason in page.partition("Beside the paper")[2]
    assert not (entered.store / "report/tables/beside-published.csv").exists()
