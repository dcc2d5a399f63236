"""Metrics that are declared here reach every output of a store that was finished without them."""

import json
import zipfile
from functools import partial

import numpy as np
import pytest
import rasterio
from PIL import Image
from scipy import ndimage
from scipy.spatial.distance import directed_hausdorff
from sklearn.metrics import cohen_kappa_score

import cryobench
from cryobench.datasets.synthetic import write_lakes, write_raster
from cryobench.evaluation import metrics
from cryobench.evaluation.metrics import COUNTS, METRICS, Metric, Tally
from cryobench.metrics.intervals import pooled_mean, pooled_score
from tests.support.manual import blocks
from tests.support.studies import TinyStudy


def kappa(counts):
    shares = counts / counts.sum(axis=(-2, -1), keepdims=True)
    chance = (shares.sum(axis=-1) * shares.sum(axis=-2)).sum(axis=-1)
    return (np.trace(shares, axis1=-2, axis2=-1) - chance) / (1 - chance)


def furthest(scene, mask):
    """Metres, and one scene to divide them by."""
    a, b = scene.truth == 1, scene.scored(mask) == 1
    if not (a.any() and b.any()):
        return 0.0, 0
    away = (ndimage.distance_transform_edt(~one)[other].max() for one, other in ((a, b), (b, a)))
    return max(away) * scene.size.side, 1


DECLARED = [
    Metric("kappa", COUNTS, partial(pooled_score, score=kappa, limits=(-1, 1)), "Cohen's kappa"),
    Metric(
        "hausdorff_m",
        Tally("hausdorff", furthest, in_metres=True),
        pooled_mean,
        title="Hausdorff distance",
        unit="m",
        best="lowest",
        form=".0f",
        definition="The Hausdorff distance is a mean over the scenes.",
    ),
]


@pytest.fixture(scope="module")
def _without(tmp_path_factory):
    study = TinyStudy.create(tmp_path_factory.mktemp("registry"))
    write_lakes(study.data, {"train": 8, "val": 2, "test": 6}, side=48)
    study.change(grid={"seeds": [0, 1, 2]}, train={"epochs": 12})
    study.run()
    return study


@pytest.fixture
def extended(_without, tmp_path):
    usual = list(METRICS)
    METRICS.extend(DECLARED)
    yield _without.copied_to(tmp_path / "study")
    METRICS[:] = usual


def labels(study, split):
    found = {}
    for path in sorted(study.data.glob(f"{split}/masks/*")):
        with rasterio.open(path) as file:
            found[path.stem] = file.read(1)
    return found


def by_hand(truths, masks):
    points = [(np.argwhere(a), np.argwhere(b)) for a, b in zip(truths, masks, strict=True)]
    pixels = [
        max(directed_hausdorff(a, b)[0], directed_hausdorff(b, a)[0])
        for a, b in points
        if len(a) and len(b)
    ]
    return {
        "kappa": cohen_kappa_score(np.ravel(truths), np.ravel(masks)),
        "hausdorff_m": 10 * np.mean(pixels),
    }


def test_the_report_gets_them_from_the_stored_masks(extended):
    before, truths = extended.table("measures.csv"), labels(extended, "test")
    assert extended.work_done_by() == (0, 0)
    rows, names = extended.table("measures.csv"), [metric.name for metric in DECLARED]
    assert [row for row in rows if row["measure"] not in names] == before

    added = {(row["seed"], row["measure"]): row for row in rows if row["measure"] in names}
    for cell in extended.table():
        with zipfile.ZipFile(next((extended.store / cell["evaluation"]).glob("*.zip"))) as archive:
            masks = [np.asarray(Image.open(archive.open(f"{name}.png"))) for name in truths]
        for name, expected in by_hand(list(truths.values()), masks).items():
            row = added[cell["seed"], name]
            low, value, high = (float(row[column]) for column in ("low", "value", "high"))
            assert low < value < high
            # A pixel is 10 m on the map, and a little more or less on the ground.
            assert value == pytest.approx(expected, rel=1e-9 if name == "kappa" else 1e-3)

    page = (extended.store / "report/index.html").read_text()
    for metric in DECLARED:
        [row] = extended.table(f"tables/lakes-{metric.name}.csv")
        mean = np.mean([float(added[seed, metric.name]["value"]) for seed in "012"])
        assert float(row[metric.heading]) == pytest.approx(mean)
    assert "is a mean over the scenes. Lower is better" in page
    assert DECLARED[1].definition in (extended.store / "report/methods.md").read_text()


def test_export_chooses_by_them_on_validation(extended):
    truths, folder = labels(extended, "val"), extended.folder / "model"
    found = []
    for seed in range(3):
        # By area bias, which leaves records of validation that lack the new metrics.
        model = cryobench.load_model(
            cryobench.export(extended.params, "lakes", folder, seed=seed, by="area_bias"), "cpu"
        )
        masks = [model.predict(extended.data / f"val/images/{name}.tif") for name in truths]
        found.append(by_hand(list(truths.values()), masks))
    best = {
        "kappa": np.argmax([own["kappa"] for own in found]),
        "hausdorff_m": np.argmin([own["hausdorff_m"] for own in found]),
    }
    for metric in DECLARED:
        cryobench.export(extended.params, "lakes", folder, by=metric.name)
        provenance = json.loads((folder / "model.json").read_text())["provenance"]
        assert provenance["seed"] == best[metric.name]
        assert provenance["chosen by"] == f"{metric.title} on validation"
    assert DECLARED[1].definition in (folder / "README.md").read_text()


def test_the_manuals_examples_work_on_masks_from_another_tool(extended, tmp_path):
    names = vars(metrics) | {"ndimage": ndimage}
    exec("\n".join(blocks("docs/metrics.md", "python")), names)
    METRICS.extend([names["ACCURACY"], names["LARGEST_ERROR"]])
    for name, mask in labels(extended, "test").items():
        mask[:3, :4] ^= 1
        mask[-1, -1] ^= 1
        write_raster(tmp_path / f"masks/{name}.png", mask[None])
    options = "--dataset", "lakes", "--name", "tool", "--predictions", tmp_path / "masks"
    extended.command("score", *options)
    rows = (row for row in extended.table("measures.csv") if row["encoder"] == "tool")
    found = {row["measure"]: row["value"] for row in rows}
    assert float(found["accuracy"]) == pytest.approx(100 * (1 - 13 / 48**2))
    assert float(found["largest_error"]) == 12
