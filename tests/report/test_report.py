import base64
import io
import re
import zipfile
from html import unescape
from types import SimpleNamespace

import numpy as np
import pytest
import rasterio
from PIL import Image
from scipy.stats import rankdata

from cryobench.config.protocols import FROZEN
from cryobench.datasets.synthetic import write_lakes
from cryobench.experiment.grid import Cell
from cryobench.render.pages import with_code
from cryobench.report.stats.leaderboard import average_ranks, leaderboards
from tests.support.studies import BACKBONE, LAKES


def result(encoder, dataset, seed, miou):
    return SimpleNamespace(
        cell=Cell(dataset, encoder, FROZEN, seed),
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
    assert [(row.encoder, row.average, row.rank) for row in board.rows.values()] == [
        ("b", 70, 1.5),
        ("a", 66, 1.5),
        ("gap", None, None),
    ]
    shown = [str(row.entries["x"]) for row in board.rows.values()]
    assert shown == ["70.00 ± 0.00", "52.00 ± 2.83", "failed"]
    assert list(board.averages_without("x").items()) == [("a", 80), ("b", 70)]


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
        assert f">{float(row['miou']):.2f}<" in page
    assert not re.search(r'(src|href)="(https?:)?//', page)

    found = re.findall(r'<img src="[^,]+,([^"]+)" alt="\w+ of (\w+)"', page)[:4]
    _, labels, prediction, errors = (
        np.asarray(Image.open(io.BytesIO(base64.b64decode(text))).convert("RGBA"))
        for text, _ in found
    )
    name, best = found[0][1], max(finished.table(), key=lambda row: float(row["val_miou"]))
    with zipfile.ZipFile(next((finished.store / best["evaluation"]).glob("*.zip"))) as archive:
        mask = np.asarray(Image.open(archive.open(f"{name}.png")))
    with rasterio.open(finished.data / f"test/masks/{name}.tif") as file:
        truth = file.read(1)
    colours = np.array([(0xC2, 0xA3, 0x6B, 255), (0, 0x72, 0xB2, 255)])
    np.testing.assert_array_equal(labels, colours[truth])
    np.testing.assert_array_equal(prediction, colours[mask])
    np.testing.assert_array_equal(errors, np.where((mask == truth)[..., None], 255, colours[mask]))
    assert not re.search(r"\bless\b", re.sub("(?s)<(script|style).*?</\\1>", "", unescape(page)))


def test_the_analyses_follow_from_the_cells(finished):
    miou = {(row["encoder"], row["protocol"]): float(row["miou"]) for row in finished.table()}
    for row in finished.table("tables/retention.csv"):
        few, whole = (miou[row["encoder"], protocol] for protocol in ("few_shot", "frozen"))
        assert float(row["retention at 10 %"]) == pytest.approx(100 * few / whole)
    for row in finished.table("tables/search-gain.csv"):
        after, before = (miou[row["encoder"], protocol] for protocol in ("lr_search", "finetune"))
        assert float(row["average"]) == pytest.approx(after - before)
    comparisons = finished.table("comparisons.csv")
    assert len(comparisons) == 2 * (4 + 2)
    for row in comparisons:
        b = miou[row["encoder_b"].removesuffix(" (fixed rate)"), row["protocol_b"]]
        assert float(row["difference"]) == pytest.approx(
            miou[row["encoder_a"], row["protocol"]] - b
        )
        # It has three test scenes.
        assert (row["low"], row["high"], row["covers"]) == ("", "", "no interval")
    findings = (finished.store / "report/index.html").read_text()
    best = max(("unet", BACKBONE), key=lambda name: miou[name, "frozen"])
    name = {"unet": "U-Net", BACKBONE: "test_resnet"}[best]
    assert f"{name} has the highest mIoU, {miou[best, 'frozen']:.2f}." in findings
    assert "the fixed-rate U-Net (the paper&#39;s comparison)" in findings
    for row, cell in zip(finished.table("tables/costs.csv"), finished.table()[::4], strict=True):
        assert float(row["parameters, M"]) * 1e6 == pytest.approx(int(cell["parameters"]))
        assert float(row["memory, MB"]) > 4 * float(row["parameters, M"])


def test_several_seeds_widen_the_interval_and_are_named(study):
    write_lakes(study.data, {"train": 8, "val": 2, "test": 6}, side=48)
    study.change(grid={"seeds": [0, 1, 2]})
    assert "as a mean of 3 seeds" in study.run().out
    assert "interval covers scenes and seeds" in (study.store / "report/index.html").read_text()
    scores = [float(row["miou"]) for row in study.table()]
    board = study.table("tables/leaderboard-frozen.csv")[0]
    assert float(board["average"]) == pytest.approx(np.mean(scores))
    assert float(board["high"]) - np.mean(scores) > 2 * np.std(scores, ddof=1) / 3**0.5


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


def test_a_setting_in_a_caution_is_set_as_code_and_the_rest_stays_text():
    assert with_code("<b> needs `group`") == "&lt;b&gt; needs <code>group</code>"
