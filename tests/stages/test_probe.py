import shutil
from collections import Counter

import numpy as np
import pytest
import rasterio
import torch

import cryobench
from cryobench.core.tiling import Box, fixed_corners
from cryobench.models.encoders.families import timm_backbone
from cryobench.models.heads import Shapes
from cryobench.models.heads.small import DampedLinearHead
from cryobench.storage.folder import features_folder
from tests.support.studies import BACKBONE


@pytest.fixture
def probed(study):
    study.add_backbone()
    study.change(grid={"protocols": ["probe"]}, probe={"steps": 20, "rates": [0.1, 0.001]})
    return study


@pytest.fixture
def encoded():
    """How often the encoder has seen each window that is not blank."""
    seen = Counter()

    def count(module, given):
        if type(module).__module__ == timm_backbone.__name__ and not given[0].is_meta:
            seen.update(image.numpy().tobytes() for image in given[0] if image.any())

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        yield seen


@pytest.mark.parametrize(
    ("length", "offsets"),
    [(100, [0]), (224, [0]), (256, [16]), (300, [0, 76]), (512, [32, 256]), (600, [0, 188, 376])],
)
def test_fixed_windows(length, offsets):
    assert fixed_corners(Box(0, 0, 224, length), (224, 224)) == [(0, at) for at in offsets]


def test_seeds_rates_and_fractions_share_the_features(probed, encoded):
    probed.change(grid={"seeds": [0, 1]}, probe={"fractions": [0.5, 1]})
    _, out, err = probed.run()
    # 13 tiles of 48 px have four windows of 32 px each. The rest are the checks of a model.
    assert Counter(encoded.values())[1] == 13 * 4
    assert len(encoded) <= 13 * 4 + 2
    assert len(probed.stored("training")) == 8
    assert "test_resnet, probe, 50 % of labels" in out
    assert "A probe is for screening" in out
    assert "probe.steps: 20" in (probed.store / "report" / "index.html").read_text()
    assert "unet is left out of probe" in err


def test_kept_features_and_workers_change_nothing(probed, forked_workers):
    probed.run()
    first = probed.table()
    damaged = sorted(features_folder().glob("*/*.safetensors"))[0]
    damaged.write_bytes(damaged.read_bytes()[:-4] + b"\1\2\3\4")
    for overrides in ["--set", "workers=2"], ["--set", "speed.feature_cache_gb=0"]:
        shutil.rmtree(probed.store / "trainings")
        shutil.rmtree(probed.store / "evaluations")
        probed.run(*overrides)
        assert probed.table() == first


@pytest.mark.parametrize(("head", "used"), [("upernet", "linear"), ("light", "light")])
def test_validation_picks_the_rate_and_the_export_gives_the_score(probed, head, used):
    probed.change(
        model={"head": head},
        probe={"steps": 150, "rates": [1e-5, 0.003 if head == "light" else 0.03]},
    )
    probed.run()
    [row], tried = probed.table(), probed.table("candidates.csv")
    assert (row["encoder"], row["head"]) == (BACKBONE, used)
    assert row["lr"] == max(tried, key=lambda one: float(one["val_miou"]))["lr"]
    assert float(row["miou"]) > float(row["baseline_miou"])

    probed.command("export", "--dataset", "lakes", "-o", probed.folder / "model")
    model, counts = cryobench.load_model(probed.folder / "model"), np.zeros((2, 2), int)
    for path in sorted((probed.data / "test" / "images").glob("*.tif")):
        with (
            rasterio.open(path) as image,
            rasterio.open(path.parents[1] / "masks" / path.name) as mask,
        ):
            truth, found = mask.read(1), model.predict(image.read(), image.descriptions, overlap=0)
        np.add.at(counts, (truth[found < 2], found[found < 2]), 1)
    iou = np.diag(counts) / (counts.sum(0) + counts.sum(1) - np.diag(counts))
    assert 100 * iou.mean() == pytest.approx(float(row["miou"]), abs=0.5)


def test_best_does_not_vary_a_probes_windows(probed):
    probed.change(recipe="best")
    probed.run()
    job = probed.results()[0].chosen
    assert (job.steps, job.spec.data.augment.flips, job.inference.flips) == (20, False, False)
    assert probed.table()[0]["head"] == "linear"


def test_beside_other_protocols_and_refitted(probed):
    probed.change(
        grid={"protocols": ["probe", "lr_search", "frozen"]}, probe={"steps": 150, "rates": [0.1]}
    )
    probed.run()
    heads = {row["protocol"]: row["head"] for row in probed.table() if row["encoder"] == BACKBONE}
    assert heads == {"probe": "linear", "lr_search": "upernet", "frozen": "upernet"}
    which = "--dataset", "lakes", "--protocol", "probe"
    probed.command("export", *which, "--refit", "-o", probed.folder / "model")


def test_a_grid_with_nothing_to_probe_is_refused(study):
    study.change(grid={"protocols": ["probe"]})
    assert "probe needs a pretrained encoder" in study.run(status=2).err


def test_the_probes_head_standardises_by_all_that_it_has_seen():
    head = DampedLinearHead(Shapes((1, 4, 4), [(3, 4, 4)]), 0, 2).double()
    weight = head.levels[0].weight.data.normal_().numpy()[:, :, 0, 0]
    rng = np.random.default_rng(0)
    batches = rng.normal(size=(5, 2, 3, 4, 4)) * [[[1]], [[7]], [[0.001]]] + rng.normal(
        size=(5, 1, 3, 1, 1)
    )
    for batch in batches:
        head([torch.tensor(batch)])
    mean, std = (moment(batches, axis=(0, 1, 3, 4))[:, None, None] for moment in (np.mean, np.std))
    expected = np.einsum("kc,nchw->nkhw", weight, (batches[0] - mean) / np.hypot(std, std.mean()))
    np.testing.assert_allclose(head.eval()([torch.tensor(batches[0])]).detach(), expected)
