import base64
import io
import re
from types import SimpleNamespace

import numpy as np
import pytest
import rasterio
from PIL import Image
from scipy.stats import rankdata

from cryobench.grid import Cell
from cryobench.report.leaderboard import average_ranks, leaderboards
from tests.support.studies import LAKES


def result(encoder, dataset, seed, miou):
    return SimpleNamespace(
        cell=Cell(dataset, encoder, "frozen", seed),
        scores=miou and SimpleNamespace(miou=miou),
        status="done" if miou else "failed",
    )


def test_a_leaderboard_by_hand():
    table = {
        "a": {"x": [50, 54], "y": [80, 80]},
        "gap": {"x": [99, None], "y": [99, 99]},
        "b": {"x": [70, 70], "y": [70, 70]},
    }
    [board] = leaderboards(
        [
            result(encoder, dataset, seed, miou)
            for encoder, row in table.items()
            for dataset, values in row.items()
            for seed, miou in enumerate(values)
        ]
    )
    assert [(row.encoder, row.average, row.rank) for row in board.rows] == [
        ("b", 70, 1.5),
        ("a", 66, 1.5),
        ("gap", None, None),
    ]
    assert [str(row.entries[0]) for row in board.rows] == ["70.00 ± 0.00", "52.00 ± 2.83", "failed"]


def test_ranks_with_ties_equal_scipys():
    scores = np.random.default_rng(0).integers(0, 4, (7, 5))
    found = average_ranks(dict(enumerate(scores.tolist())))
    assert list(found.values()) == pytest.approx(rankdata(-scores, axis=0).mean(axis=1))


def test_the_page_has_a_board_for_each_protocol_and_true_pictures(finished):
    page = (finished.store / "report/index.html").read_text()
    assert re.findall("<h3>(.*)</h3>", page) == [
        "frozen",
        "few_shot (10 %)",
        "finetune",
        "lr_search",
    ]
    for row in finished.table():
        assert f"<td>{float(row['miou']):.2f}" in page
    assert not re.search(r'(src|href)="(https?:)?//', page)

    encoded, name = re.search(r'base64,([^"]+)" alt="Labels of (\w+)"', page).groups()
    picture = np.asarray(Image.open(io.BytesIO(base64.b64decode(encoded))))
    with rasterio.open(finished.data / f"test/masks/{name}.tif") as file:
        np.testing.assert_array_equal((picture == (0, 0x72, 0xB2)).all(axis=2), file.read(1) == 1)


def test_class_scores_average_to_the_cells(finished):
    by_class = finished.table("classes.csv")
    for index, row in enumerate(finished.table()):
        land, lake = by_class[2 * index : 2 * index + 2]
        assert (land["class"], lake["class"]) == ("land", "lake")
        assert int(land["pixels"]) + int(lake["pixels"]) == 3 * 48 * 48
        assert (float(land["iou"]) + float(lake["iou"])) / 2 == pytest.approx(float(row["miou"]))


def test_users_text_stays_text(study):
    classes = {"<script>alert(1)</script>": 0, '=HYPERLINK("x"),[/b]': 1}
    study.change(datasets={"lakes": LAKES | {"classes": classes}})
    study.run()
    page = (study.store / "report/index.html").read_text()
    assert "<script>alert" not in page
    assert "&lt;script&gt;alert(1)" in page
    assert study.table("classes.csv")[1]["class"] == '\'=HYPERLINK("x"),[/b]'
