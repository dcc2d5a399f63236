"""Two datasets with the same labels and split, and a third with others."""

import json
import shutil

import numpy as np
import pytest
from scipy import stats

import cryobench
from cryobench.datasets.synthetic import write_lakes
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.study import Study
from cryobench.report.stats.analysis import Analysis
from tests.support.studies import LAKES, TinyStudy

DIM = LAKES | {"omit": ["B3", "B8", "B11", "B12"]}


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    study = TinyStudy.create(tmp_path_factory.mktemp("twins") / "study")
    shutil.copytree(study.data, study.data.with_name("other"))
    write_lakes(study.data, {"train": 8, "val": 2, "test": 6}, side=48)
    other = json.loads(json.dumps(LAKES).replace("data/lakes", "data/other"))
    datasets = {"dim": DIM, "lakes": LAKES, "other": other}
    study.change(datasets=datasets, grid={"datasets": list(datasets), "encoders": ["threshold"]})
    return study, study.run().out


def test_the_difference_has_the_interval_of_a_paired_jackknife(ran):
    study, printed = ran
    dim, lakes, _ = (result.evaluation.scenes for result in study.results())

    def gap(kept):
        counts = (own.in_order(dim.names)[kept].sum(axis=0) for own in (lakes, dim))
        ours, theirs = (
            np.mean(c.diagonal() / (c.sum(0) + c.sum(1) - c.diagonal())) for c in counts
        )
        return 100 * (ours - theirs)

    whole, without = gap(slice(None)), [gap(np.arange(6) != n) for n in range(6)]
    # Student's t has the freedom of Kish's effective number of places.
    sizes = np.abs(without - np.mean(without))
    reach = stats.t.ppf(0.975, sizes.sum() ** 2 / (sizes**2).sum() - 1) * np.sqrt(
        5 * np.var(without)
    )
    [row] = study.table("tables/dataset-pairs.csv")
    assert (row["dataset"], row["against"], row["encoder"]) == ("lakes", "dim", "threshold")
    found = [float(row[key]) for key in ("difference", "low", "high")]
    assert found == pytest.approx([whole, whole - reach, whole + reach])
    sentence = f"the mIoU on lakes minus that on dim is {whole:+.2f} (95 % interval"
    assert sentence in printed
    assert sentence in (study.store / "report/index.html").read_text()
    assert sentence in str(cryobench.read_results(study.params).findings)


def test_the_same_labels_count_once_in_an_average(ran):
    study, _ = ran
    scores = {row["dataset"]: float(row["miou"]) for row in study.table()}
    [board] = Analysis(Ledger(Study.from_file(study.params))).boards
    assert board.averages["threshold"] == pytest.approx((scores["dim"] + scores["other"]) / 2)


@pytest.mark.parametrize(
    "change", [{"classes": {"land": 1, "lake": 0}}, {"split": {"folds": 3}}, {"group": r"(\d)\d$"}]
)
def test_other_labels_splits_or_places_make_no_pair(study, change):
    study.change(datasets={"dim": DIM | change}, grid={"datasets": ["lakes", "dim"]})
    study.command("ingest")
    ledger = Ledger(Study.from_file(study.params))
    assert not ledger.data("lakes").has_labels_of(ledger.data("dim"))
