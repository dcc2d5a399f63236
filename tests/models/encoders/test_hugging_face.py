"""`hf:` encoders give the features that transformers gives for the same repository."""

import json
from importlib.metadata import PackageNotFoundError

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import cryobench
from cryobench.models.adapters import attention_weights
from cryobench.models.encoders import hugging_face
from cryobench.models.encoders.contract import check_contract
from cryobench.models.encoders.registry import find_encoder
from cryobench.models.layers import widen
from cryobench.models.weights import fetch_weights
from cryobench.storage.folder import FolderStore
from cryobench.storage.tensors import read_tensors

TINY = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "patch_size": 8}
TINY |= {"intermediate_size": 32, "image_size": 32}


def fetched(name, folder):
    encoder, store = find_encoder(name), FolderStore(folder)
    [stored] = fetch_weights(store, [encoder]).values()
    model = encoder.build(encoder.trial_config())
    model.load_state_dict(read_tensors(store, stored.file))
    return model.eval()


def as_maps(states, taps, side):
    return [states[tap + 1][:, 1:].reshape(1, side, side, -1).permute(0, 3, 1, 2) for tap in taps]


@torch.no_grad()
@pytest.mark.network
@pytest.mark.parametrize(
    "repository", ["facebook/dinov2-small", "google/vit-base-patch16-224", "microsoft/resnet-50"]
)
def test_real_models_give_transformers_own_features(repository, tmp_path):
    image = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    theirs = transformers.AutoModel.from_pretrained(repository).eval()
    states = theirs(image, output_hidden_states=True).hidden_states
    if "resnet" in repository:
        expected = list(states[1:])
    elif "dinov2" in repository:
        expected = as_maps(list(map(theirs.layernorm, states)), (3, 5, 7, 11), 16)
    else:
        expected = as_maps(states, (3, 5, 7, 11), 14)
    found = fetched(f"hf:{repository}", tmp_path)(image)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Publishes a model as me/net, in a folder that stands in for the Hub."""

    def download(repository, file, revision=None):
        path = tmp_path / "hub" / (revision or "main") / file
        if not path.exists():
            raise OSError("404 Client Error")
        return str(path)

    def publish(model, revision="main", **fields):
        model.save_pretrained(folder := tmp_path / "hub" / revision)
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | fields))
        return folder

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return publish


def tiny(kind, seed=0, **fields):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **fields or TINY)
    return transformers.AutoModel.from_config(config)


FAMILIES = {
    "vit": {},
    "deit": {},
    "vit_mae": {},
    "beit": TINY | {"use_absolute_position_embeddings": True},
    "dinov2_with_registers": {},
    "clip": {"vision_config": TINY, "text_config": TINY | {"vocab_size": 8}},
    "siglip": {"vision_config": TINY, "text_config": TINY | {"vocab_size": 8}},
    "swin": {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 4},
    "convnext": {"hidden_sizes": [4, 8, 8, 8], "depths": [1, 1, 1, 1]},
    "segformer": {"hidden_sizes": [8, 8, 10, 8], "depths": [1, 1, 1, 1]},
}


@pytest.mark.parametrize("kind", FAMILIES)
def test_other_families_keep_the_contract_and_can_be_widened(kind, hub, tmp_path):
    hub(tiny(kind, **FAMILIES[kind]))
    model = fetched("hf:me/net", tmp_path / "store")
    checks = check_contract(find_encoder("hf:me/net"), model)
    assert [check for check in checks if not check.passed] == []
    assert any(attention_weights(model)) == (kind != "convnext")
    image = torch.randn(1, 3, 64, 64)
    before = model.eval()(image)
    widen(model, ["red", "green", "blue"] * 2)
    torch.testing.assert_close(model(image.repeat(1, 2, 1, 1)), before, atol=1e-4, rtol=1e-4)


def test_a_revision_is_another_model_and_tensors_keep_the_hubs_names(hub, tmp_path):
    hub(tiny("vit"))
    published = load_file(hub(tiny("vit", seed=1), "v1") / "model.safetensors")
    state = fetched("hf:me/net@v1", tmp_path / "store").state_dict()
    expected = {f"model.{name}": t for name, t in published.items() if "pooler" not in name}
    torch.testing.assert_close(dict(state), expected)


def test_a_checkpoint_that_lacks_a_block_is_refused(hub, study):
    hub(tiny("vit"), num_hidden_layers=5)
    assert "tensors missing: 16" in study.run("--set", "grid.encoders=hf:me/net", status=1).out


def test_a_repositorys_code_is_never_run(hub, study):
    code = {"auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    folder = hub(tiny("vit"), model_type="own", **code)
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    study.change(grid={"encoders": ["hf:me/net"]})
    assert "which cryobench never runs" in study.run(status=2).err
    hub(tiny("vit"), attn_implementation="me/kernel", **code)
    study.run()
    assert not (folder / "ran").exists()
    # Nor can an exported model or a pod's settings name any.
    named = {"attn_implementation": "me/kernel", "inner": {"_attn_implementation": "me/kernel"}}
    brought = json.dumps(json.loads(find_encoder("hf:me/net").architecture) | named)
    assert "kernel" not in find_encoder("hf:me/net", description=brought).architecture


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("hf:me/net", "not a vision backbone"),
        ("hf:me/net@absent", "Check the name, the revision"),
        ("hf:https://huggingface.co/me/net", "write hf:https"),
    ],
)
def test_a_wrong_name_is_refused_before_any_work(hub, study, name, expected):
    hub(tiny("bert", hidden_size=8, num_attention_heads=1, num_hidden_layers=1, vocab_size=8))
    study.change(grid={"encoders": [name]})
    assert expected in study.run(status=2).err
    assert not study.store.exists()


def test_an_export_needs_the_extra_and_not_the_hub(hub, study, monkeypatch):
    folder = hub(tiny("dinov2"))
    study.change(grid={"encoders": ["hf:me/net"], "protocols": ["lora"]})
    study.run()
    model = cryobench.export(study.params, "lakes", study.folder / "model", force=True)
    tested = study.results()[0].evaluation.counts
    (folder / "config.json").unlink()
    counts = np.zeros(2, int)
    for scene in study.data.glob("test/images/*"):
        counts += np.bincount(cryobench.load_model(model).predict(scene).ravel(), minlength=2)
    assert counts.tolist() == tested.sum(axis=0).tolist()
    assert "needs the package transformers" in (model / "README.md").read_text()

    def absent(package):
        raise PackageNotFoundError(package)

    monkeypatch.setattr(hugging_face, "version", absent)
    assert "pip install '.[hf]'" in study.command("plan", status=2).err
    with pytest.raises(cryobench.CryobenchError, match=r"install transformers 5.*'\.\[hf\]'"):
        cryobench.load_model(model)
