import hashlib

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

from cryobench.core.errors import WeightsError
from cryobench.experiment.jobs import window
from cryobench.models.encoders.registry import find_encoder
from cryobench.models.layers import folded
from cryobench.models.weights import fetch_weights, stored_weights
from cryobench.storage.folder import FolderStore
from cryobench.storage.tensors import read_tensors
from tests.support.studies import BACKBONE, write_timm_checkpoint


def fetched(tmp_path, name, file=None):
    store, encoder = FolderStore(tmp_path / "store"), find_encoder(name)
    stored = fetch_weights(store, [encoder], file)[name]
    model = encoder.build(encoder.trial_config())
    model.load_state_dict(read_tensors(store, stored.file))
    return model.eval()


@pytest.mark.parametrize(
    ("name", "sides"),
    [
        ("test_resnet.r160_in1k", [40, 20, 10, 5]),
        ("test_convnext.r160_in1k", [40, 20, 10, 5]),
        ("test_efficientnet.r160_in1k", [40, 20, 10, 5]),
        ("test_vit.r160_in1k", [10, 10, 10, 10]),
        ("swin_tiny_patch4_window7_224.ms_in1k", [56, 28, 14, 7]),
    ],
)
def test_four_levels_with_the_checkpoints_values(tmp_path, name, sides):
    file = write_timm_checkpoint(tmp_path / "model.safetensors", name)
    reference = timm.create_model(name).eval()
    reference.load_state_dict(load_file(file))
    size = find_encoder(f"timm:{name}").input_size
    images = torch.randn(1, 3, size, size)
    with torch.no_grad():
        maps = fetched(tmp_path, f"timm:{name}", file)(images)
        deepest = reference.forward_intermediates(images, intermediates_only=True)[-1]
    assert [tuple(features.shape[-2:]) for features in maps] == [(side, side) for side in sides]
    torch.testing.assert_close(maps[-1], deepest)


@pytest.mark.network
def test_the_published_resnet18_gives_timms_own_features(tmp_path):
    try:
        ours = fetched(tmp_path, "timm:resnet18.a1_in1k")
    except WeightsError as error:
        if "could not be downloaded" not in str(error):
            raise
        pytest.skip(str(error))
    theirs = timm.create_model("resnet18.a1_in1k", pretrained=True, features_only=True).eval()
    images = torch.randn(1, 3, 64, 64)
    torch.testing.assert_close(ours(images), theirs(images)[1:])


def test_the_source_files_hash_is_recorded(tmp_path):
    file = write_timm_checkpoint(tmp_path / "model.safetensors")
    stored = fetch_weights(FolderStore(tmp_path), [find_encoder(BACKBONE)], file)[BACKBONE]
    assert stored.source_sha256 == hashlib.sha256(file.read_bytes()).hexdigest()


def without_a_layer(file):
    save_file({k: v for k, v in load_file(file).items() if not k.startswith("layer4")}, file)


@pytest.mark.parametrize(
    "damage",
    [
        without_a_layer,
        lambda file: file.write_bytes(file.read_bytes()[:-10]),
        lambda file: file.write_text("<!doctype html>"),
        lambda file: file.unlink(),
        lambda file: write_timm_checkpoint(file, "test_vit.r160_in1k"),
    ],
)
def test_a_bad_checkpoint_stores_nothing(tmp_path, damage):
    file = write_timm_checkpoint(tmp_path / "model.safetensors")
    damage(file)
    with pytest.raises(WeightsError, match=r"model\.safetensors"):
        fetch_weights(FolderStore(tmp_path), [find_encoder(BACKBONE)], file)
    assert stored_weights(FolderStore(tmp_path), find_encoder(BACKBONE)) is None


@pytest.mark.parametrize(
    ("name", "crop", "tile", "expected"),
    [
        ("unet", None, (480, 300), (480, 300)),
        ("unet", 128, (480, 480), (128, 128)),
        ("unet", None, (8, 40), (32, 40)),
        ("vit", 128, (96, 96), (224, 224)),
        ("timm:resnet18.a1_in1k", None, (512, 512), (224, 224)),
        ("timm:resnet18.a1_in1k", None, (96, 512), (96, 224)),
        ("timm:test_vit.r160_in1k", 64, (512, 512), (160, 160)),
    ],
)
def test_window_sizes(name, crop, tile, expected):
    assert window(find_encoder(name), crop, tile) == expected


def test_an_encoder_that_would_see_only_zeros_is_refused_before_any_work(study):
    study.change(grid={"encoders": [BACKBONE]})
    message = study.run("--set", "datasets.lakes.bands=[VV, VH]", status=2).err
    assert "would see only zeros on lakes" in message
    assert not study.store.exists()


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "resnet34.tv_in1k"])
def test_our_resnets_start_train_and_map_as_timms_do(name):
    encoder, images = find_encoder(f"timm:{name}"), torch.randn(2, 3, 45, 64)
    builders = (
        lambda: encoder.build(encoder.trial_config()).features,
        lambda: timm.create_model(name, features_only=True, out_indices=(1, 2, 3, 4)),
    )
    networks, outcomes = [], []
    for build in builders:
        torch.manual_seed(0)
        networks.append(network := build())
        optimiser = torch.optim.SGD(network.parameters(), 0.1)
        for _ in range(2):
            sum(level.square().mean() for level in network(images)).backward()
            optimiser.step()
        outcomes.append(network.state_dict())
    assert list(outcomes[0]) == list(outcomes[1])
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)
    ours, theirs = (network.double().eval() for network in networks)
    with torch.no_grad(), folded(ours):
        torch.testing.assert_close(ours(images.double()), theirs(images.double()))
