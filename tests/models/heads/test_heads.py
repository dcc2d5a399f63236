"""Any head goes with any encoder."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import cryobench
from cryobench.config.heads import HEADS
from cryobench.models.segmenter import build_head, model_size
from cryobench.models.spec import HeadSpec, ModelSpec
from tests.support.folders import jobs_of
from tests.support.studies import BACKBONE

# The maps that each kind of encoder gives for 3 x 70 x 98 px.
MAPS = {
    "pyramid": [(4, 18, 25), (6, 9, 13), (8, 5, 7), (8, 3, 4)],
    "plain": [(6, 5, 7)] * 4,
    "one map": [(6, 9, 12)],
    "two deepest alike": [(4, 9, 13), (6, 5, 7), (8, 3, 4), (8, 3, 4)],
    "full size": [(2, 70, 98), (4, 35, 49), (4, 17, 24), (4, 8, 12), (4, 4, 6)],
}


def built(name, images, maps, classes):
    head = HeadSpec(kind=HEADS[name].kind, width=4, classes=classes)
    return build_head(images, maps, ModelSpec.model_construct(head=head))


def run_head(name, kind):
    torch.manual_seed(0)
    images = torch.randn(2, 3, 70, 98, requires_grad=True)
    maps = [torch.randn(2, *shape, requires_grad=True) for shape in MAPS[kind]]
    head = built(name, images, maps, 3)
    return head, images, maps, head(maps, images) if name in ("unet", "lean") else head(maps)


@pytest.mark.parametrize("kind", MAPS)
@pytest.mark.parametrize("name", HEADS)
def test_every_map_reaches_the_logits(name, kind):
    _, _, maps, logits = run_head(name, kind)
    logits.square().sum().backward()
    assert logits.shape[:2] == (2, 3)
    assert all(features.grad.any() for features in maps)
    if name in ("unet", "lean"):
        assert logits.shape[2:] == (70, 98)


def test_linear_is_one_classifier_over_the_resized_and_joined_maps():
    head, _, maps, logits = run_head("linear", "pyramid")
    standard = [F.batch_norm(features, None, None, training=True) for features in maps]
    joined = torch.cat([F.interpolate(m, (18, 25), mode="bilinear") for m in standard], dim=1)
    weight = torch.cat([level[1].weight for level in head.levels], dim=1)
    torch.testing.assert_close(logits, F.conv2d(joined, weight, head.levels[0][1].bias))


def test_the_unet_head_learns_lines_that_are_finer_than_any_map():
    torch.manual_seed(0)
    head = built("unet", torch.zeros(1, 1, 32, 32), [torch.zeros(1, 4, 2, 2)], 2)
    optimiser = torch.optim.Adam(head.parameters(), 0.03)
    for _ in range(60):
        lines = (torch.rand(4, 32, 1) < 0.2).expand(-1, -1, 32)
        logits = head([torch.randn(4, 4, 2, 2)], lines[:, None].float())
        optimiser.zero_grad()
        F.cross_entropy(logits, lines.long()).backward()
        optimiser.step()
    assert (logits.argmax(dim=1) == lines).float().mean() > 0.99


@pytest.mark.large
@pytest.mark.parametrize("channels", [64, 512])
@pytest.mark.parametrize(
    "encoder", ["unet", "vit", "prithvi", "galileo_nano", "timm:resnet18", "timm:resnet50"]
)
def test_light_has_under_a_twentieth_of_upernets_operations(study, encoder, channels):
    blocks = {head: {"base": encoder, "head": head} for head in ("upernet", "light")}
    study.change(grid={"encoders": list(blocks)}, encoders=blocks, train={"crop": 224})
    jobs = jobs_of(study, f"model.decoder_channels={channels}")[1]
    full, light = (model_size(job.encoder, job.spec.model).head_flop for job in jobs.values())
    assert 0 < 20 * light < full


def test_heads_share_a_leaderboard_and_only_the_unet_is_the_baseline(study):
    study.add_backbone()
    blocks = {f"resnet_{head}": {"base": BACKBONE, "head": head} for head in ("unet", "light")}
    blocks["half"] = {"base": "unet", "head": "upernet"}
    names = [*blocks, BACKBONE, "unet"]
    study.change(grid={"encoders": names}, encoders=blocks, model={"head": "linear"})
    study.run()
    rows = {row["encoder"]: row for row in study.table()}
    assert [rows[name]["head"] for name in names] == ["unet", "light", "upernet", "linear", "unet"]
    assert len({row["training"] for row in rows.values()}) == 5
    assert {row["against"] for row in study.table("tables/against-unet-frozen.csv")} == {"unet"}

    # Kept features change nothing for a head that also reads the image, and exports agree.
    for name, result in zip(names[:3], study.results(), strict=False):
        model = cryobench.export(
            study.params, "lakes", study.folder / name, encoder=name, force=True
        )
        for split, counts in (
            ("test", result.evaluation.counts),
            ("val", result.chosen.record.history.best.counts),
        ):
            maps = map(cryobench.load_model(model).predict, study.data.glob(f"{split}/images/*"))
            found = sum(np.bincount(classes.ravel(), minlength=2) for classes in maps)
            np.testing.assert_allclose(found, np.sum(counts, axis=0), atol=2)


def test_naming_the_default_heads_trains_nothing_again(finished):
    assert finished.work_done_by(
        "--set", "model.head=upernet", "--set", "encoders.unet.head=unet"
    ) == (0, 0)


def test_an_unknown_head_is_refused(study):
    assert (
        "Did you mean 'light'?" in study.command("plan", "--set", "model.head=lite", status=2).err
    )
