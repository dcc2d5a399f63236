"""`export --onnx` and `Model.module`. Both must give what `Model.predict` gives."""

import json
import re
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import rasterio
import torch
from huggingface_hub import ModelCard
from rasterio.transform import from_origin

import cryobench
from cryobench.config.heads import HEAD_KINDS
from cryobench.config.training import InferenceSettings
from cryobench.core.bands import Channel
from cryobench.core.formulas import parse_formula
from cryobench.datasets.synthetic import write_raster
from cryobench.exporting import onnx_file
from cryobench.exporting.card import hub_header
from cryobench.geo.derived import slope
from cryobench.geo.values import Derivation, Origin
from cryobench.inference.devices import Arithmetic
from cryobench.inference.exports import open_export
from cryobench.inference.records import Normalisation
from cryobench.inference.windows import Predictor
from cryobench.models.encoders.catalogue import BUILT_IN
from cryobench.models.encoders.hugging_face import hub_encoder
from cryobench.models.segmenter import build_model
from cryobench.models.spec import EncoderSpec, HeadSpec, ModelSpec
from tests.support.studies import BACKBONE, LAKES, REPOSITORY, TinyStudy

RELEASED = REPOSITORY / "tests/released/905d037/model"
PLACE = {"crs": "EPSG:32645", "transform": from_origin(5e5, 31e5, 10, 10)}
OWN_HEADS = {"unet": "unet", "forest": "trees", "threshold": "cuts", "logistic": "logistic"}


def through_onnx(file, images):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(file, options).run(None, {"image": np.float32(images)})[0]


def untrained(encoder, head, window=None, members=1, flips=False, overlap=0.0, **fields):
    """A model of random weights, whose first channel is the dataset's last band."""
    config, record = encoder.trial_config(), open_export(RELEASED)[1]
    count, waves = len(config.bands), config.wavelengths or [None] * len(config.bands)
    channels = [
        Channel(name=name, how="matched", index=count - 1 - slot, wavelength=wave)
        for slot, (name, wave) in enumerate(zip(config.bands, waves, strict=True))
    ]
    own = EncoderSpec(
        **{"name": encoder.name, "version": "", "variant": encoder.variant, "width": 4},
        **{"weights_sha256": None, "tensors_sha256": None, "options": encoder.options},
        **{"channels": channels, "taps": encoder.taps, "architecture": encoder.architecture},
    )
    window = window or (encoder.input_size or 32,) * 2
    model = ModelSpec(
        encoder=own, head=HeadSpec(kind=head, width=16, classes=3), trained="all", window=window
    )
    spec = record.spec.model_copy(update={"model": model})
    moments = [
        Normalisation(mean=np.arange(count) / 9 + n / 5, std=np.arange(count) / 7 + 1)
        for n in range(members)
    ]
    record = record.model_copy(
        update={
            **{"spec": spec, "bands": tuple(f"x{n}" for n in range(count)), "origin": None},
            **{"classes": ("a", "b", "c"), "band_ranges": [(-9, 9)] * count, "familiar": None},
            **{"normalisation": moments[0], "other_members": moments[1:], "pixel_metres": None},
            "inference": InferenceSettings(flips=flips, overlap=overlap),
            **fields,
        }
    )
    predictors = []
    for seed, normalisation in enumerate(moments):
        network = build_model(encoder, model, seed, None).eval()
        for name, values in network.head.state_dict().items():
            # As these start, every pixel would get the same answer.
            if not values.any():
                is_index = not values.is_floating_point()
                values.random_(count) if is_index else values.uniform_(0.01, 1)
                values -= 0.5 if name.endswith(("weight", "thresholds", "cuts")) else 0
        predictors.append(
            Predictor.of(network, spec, normalisation, Arithmetic(torch.device("cpu")))
        )
    with torch.no_grad():
        logits = network(torch.randn(1, count, *window))
    return cryobench.Model(record, predictors, flips, temperature=float(logits.std()) / 2)


def assert_all_agree(model, *sizes, images=None, rounded=0.0):
    """`rounded` is the share of values that may lie on the other side of a threshold."""
    file, rng = onnx_file.onnx_file(model.module, model.record), np.random.default_rng(1)
    for size in sizes:
        batch = np.float32(rng.normal(size=(size[0], len(model.bands), *size[1:])))
        batch = batch if images is None else images
        batch[0, -1, 2:5, 1:4] = np.nan
        expected = [
            model.predict(own, model.bands, probabilities=True, force=True) for own in batch
        ]
        assert np.isnan(expected[0][:, 2:5, 1:4]).all()
        assert np.nanstd(expected[0], axis=(1, 2)).max() > 1e-3
        with torch.no_grad():
            by_torch = model.module(torch.from_numpy(batch)).numpy()
        for found in (by_torch, through_onnx(file, batch)):
            assert found.shape == np.shape(expected)
            assert (
                np.mean(~np.isclose(found, expected, rtol=0, atol=1e-4, equal_nan=True)) <= rounded
            )
    return file


@pytest.mark.large
@pytest.mark.parametrize(
    "options",
    [{}, {"overlap": 0.3, "flips": True, "members": 2}, {"window": (32, 48), "flips": True}],
)
def test_any_size_and_batch_gets_the_probabilities_of_a_map(options):
    model = untrained(BUILT_IN["unet"], "unet", **options)
    # 65 puts a window at 16.5, which is rounded to the even side.
    file = assert_all_agree(model, (1, 32, 32), (3, 9, 70), (1, 65, 101), (2, 40, 6))
    onnx.checker.check_model(file, full_check=True)
    assert str(REPOSITORY).encode() not in file


@pytest.mark.large
@pytest.mark.parametrize("head", sorted(HEAD_KINDS.keys() - {"unet"}))
def test_every_head(head):
    encoder = {"trees": "forest", "cuts": "threshold"}.get(head, "galileo_nano")
    model = untrained(BUILT_IN[encoder], head, (32, 32))
    assert_all_agree(model, (1, 40, 33), rounded=0.005 * (head == "trees"))


@pytest.mark.large
def test_an_encoder_of_transformers():
    sizes = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "patch_size": 8}
    encoder = hub_encoder("hf:ice/vit", json.dumps({"model_type": "vit", "image_size": 16} | sizes))
    assert_all_agree(untrained(encoder, "light", (32, 32)), (1, 40, 33))


@pytest.mark.slow
@pytest.mark.parametrize(
    "encoder",
    [form for encoder in BUILT_IN.values() for form in encoder.forms()],
    ids=lambda form: f"{form.name}-{form.variant}",
)
def test_every_built_in_encoder(encoder):
    model = untrained(encoder, OWN_HEADS.get(encoder.name, "upernet"))
    height, width = model.record.spec.model.window
    weights = sum(own.nbytes for own in model.module.state_dict().values())
    if (encoder.name, encoder.variant) == ("croma", "joint"):
        with pytest.raises(cryobench.CryobenchError, match=r"weights take 2\.\d+ GB"):
            onnx_file.require_room(model.record, weights)
    else:
        assert_all_agree(model, (1, height - 3, width), rounded=0.005 * (encoder.name == "forest"))


@pytest.mark.large
@pytest.mark.parametrize("backscatter", ["power", "amplitude"])
def test_bands_are_derived_inside(backscatter):
    read = ("green", "nir", "VV", "VH")
    formulas = [parse_formula(text).among(read, read) for text in ("ndwi", "VV/VH", "decibels")]
    derivation = Derivation(
        **{"read": read, "meanings": read, "formulas": formulas, "backscatter": backscatter},
        omitted=("green", "nir", "VH"),
    )
    fields = {"origin": Origin(derivation=derivation), "bands": ("VV", "ndwi", "VV_over_VH")}
    model = untrained(BUILT_IN["unet"], "unet", **fields)
    images = np.float32(np.random.default_rng(0).normal(0.5, 0.4, (1, 4, 32, 32)))
    assert model.module.bands == read
    assert_all_agree(model, (1, 32, 32), images=images)


def test_the_module_has_gradients_and_is_a_copy():
    model = untrained(BUILT_IN["unet"], "unet")
    image = np.float32(np.random.default_rng(0).normal(size=(3, 40, 40)))
    image[0, :4] = np.nan
    before = model.predict(image, model.bands, probabilities=True)
    model.module(torch.from_numpy(image)[None])[0, 0, 4:].log().mean().backward()
    gradients = torch.cat([own.grad.flatten() for own in model.module.parameters()])
    assert gradients.isfinite().all()
    assert gradients.any()
    torch.optim.SGD(model.module.parameters(), 1).step()
    np.testing.assert_array_equal(model.predict(image, model.bands, probabilities=True), before)
    with pytest.raises(ValueError, match="with the bands x0, x1, x2"):
        model.module(torch.from_numpy(image))


def test_the_hub_is_told_only_a_score_that_needs_no_warning():
    record, name = open_export(RELEASED)[1], 'a: "b"\n---\nc'
    fields = {"provenance": record.provenance | {"dataset": name}, "scores": {"test_miou": 81.236}}

    def header(is_synthetic=False, **changes):
        own = record.model_copy(update=fields | {"warnings": []} | changes)
        text = hub_header(own, BUILT_IN["dofa"].weights, is_synthetic)
        return ModelCard(f"---\n{text}\n---\n").data

    [score] = header().eval_results
    assert (score.dataset_name, score.metric_value) == (name, 81.24)
    assert header().model_name == f"unet for {name}"
    assert header().base_model == "earthflow/DOFA"
    for other in (header(True), header(warnings=["a leak"]), header(unfit=("it is blank",))):
        assert other.eval_results is None


def run_the_card(folder):
    """In a process that can import neither cryobench nor torch."""
    [script] = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    assert len(script.splitlines()) == 10
    barred = "import sys; sys.modules.update(cryobench=None, torch=None)\n"
    subprocess.run([sys.executable, "-c", barred + script], cwd=folder, check=True)
    with rasterio.open(folder / "map.tif") as file:
        assert (file.transform, file.nodata) == (PLACE["transform"], 255)
        return file.read(1)


def test_the_cards_lines_give_cryobenchs_classes(learned, scene, tmp_path):
    folder = tmp_path / "model"
    said = learned.command(
        "export", "--dataset", "lakes", "--encoder", "unet", "--onnx", "-o", folder
    )
    assert "model.onnx was checked against torch" in said.out
    values = scene[0].copy()
    # One band alone may well be 0, so only the first of these is a gap.
    values[:, 20:24, 20:30], values[1, 30:33, 5:9] = 0, 0
    write_raster(folder / "scene.tif", values, scene[1], nodata=0, **PLACE)
    model = cryobench.load_model(folder)
    expected = model.predict(folder / "scene.tif")
    assert ({*expected.flat}, (expected == 255).sum()) == ({0, 1, 255}, 40)
    np.testing.assert_array_equal(run_the_card(folder), expected)
    assert model.record.calibration.temperature != 1
    np.testing.assert_allclose(
        through_onnx(folder / "model.onnx", scene[0][None])[0],
        model.predict(*scene, probabilities=True),
        atol=1e-4,
    )
    told = {
        own.key: json.loads(own.value) for own in onnx.load(folder / "model.onnx").metadata_props
    }
    assert (told["bands"], told["classes"]) == (LAKES["bands"], ["land", "lake"])

    header = ModelCard.load(folder / "README.md").data
    assert (header.pipeline_tag, header.library_name) == ("image-segmentation", "cryobench")

    # The file of an earlier model must not pass for the new one's.
    learned.command("export", "--dataset", "lakes", "--encoder", BACKBONE, "--force", "-o", folder)
    assert not (folder / "model.onnx").exists()
    assert "```python" not in (folder / "README.md").read_text()


def test_the_cards_lines_with_scales_fill_layers_and_slope(tmp_path):
    study, rng = TinyStudy.create(tmp_path / "study"), np.random.default_rng(0)
    for n in range(6):
        image, heights = (
            rng.integers(500, 3000, (3, 40, 40), "int16"),
            rng.normal(40, 3, (1, 40, 40)),
        )
        place = {"crs": "EPSG:6932", "transform": from_origin(1000 * n, 0, 10, 10)}
        write_raster(study.folder / f"images/{n}.tif", image, **place)
        write_raster(study.folder / f"dems/{n}.tif", np.float32(heights), **place)
        is_lake = (2 * image[0] > 3 * image[2]) & (heights < 42)
        write_raster(study.folder / f"masks/{n}.tif", np.uint8(is_lake), **place)
    declared = {
        **{"images": "images/*.tif", "masks": "masks/*.tif", "bands": ["green", "junk", "nir"]},
        **{"classes": {"land": 0, "lake": 1}, "scale": [2, 7, 3], "nodata": -9, "omit": "junk"},
        **{"layers": {"elevation": "dems/*.tif"}, "derive": ["ndwi", "slope"], "offset": 5},
    }
    study.change(datasets={"lakes": declared}, grid={"encoders": ["forest"]}, model={"window": 32})
    study.run()
    folder = cryobench.export(study.params, "lakes", tmp_path / "model", onnx=True)
    image[2, 3:6, 7:9] = -9
    layers = {"elevation": heights[0]}
    expected = cryobench.load_model(folder).predict(
        image, declared["bands"], layers=layers, pixel_size=10
    )
    steepness = slope(np.pad(heights[0], 1, constant_values=np.nan), np.array([10, 10, 0]))
    write_raster(folder / "scene.tif", np.float32([*image, *heights, steepness]), **PLACE)
    assert "order: green, junk, nir, elevation, slope." in (folder / "README.md").read_text()
    assert {*expected.flat} == {0, 1, 255}
    np.testing.assert_array_equal(run_the_card(folder), expected)


def test_members_share_a_frozen_encoder(study, tmp_path):
    study.add_backbone()
    study.change(grid={"encoders": [BACKBONE], "seeds": [0, 1]}, model={"head": "linear"})
    study.run()
    folder = cryobench.export(study.params, "lakes", tmp_path, ensemble=True, onnx=True, force=True)
    sizes = [(folder / f"model.{kind}").stat().st_size for kind in ("onnx", "safetensors")]
    assert sizes[0] < 1.3 * sizes[1]
    with rasterio.open(min(study.data.glob("test/images/*"))) as file:
        found = through_onnx(folder / "model.onnx", file.read()[None])[0]
        expected = cryobench.load_model(folder).predict(file.name, probabilities=True)
    np.testing.assert_allclose(found, expected, atol=1e-4)


NETWORK = """
import torch

class Net(torch.nn.Conv2d):
    def forward(self, images):
        found = super().forward(images)
        return [{}]

def build(config):
    return Net(len(config.bands), 8, 4, 4)
"""


@pytest.mark.parametrize(
    ("output", "why"),
    [
        ("found if float(found.detach().sum()) > 0 else -found", "data-dependent"),
        ("-found if torch.compiler.is_exporting() else found", "would differ from torch's"),
    ],
)
def test_what_cannot_be_traced_rightly_is_refused_by_name(study, tmp_path, output, why):
    (study.folder / "net.py").write_text(NETWORK.format(output))
    study.change(grid={"encoders": ["python:net.py:build"]}, model={"head": "linear"})
    study.run()
    options = "--dataset", "lakes", "--onnx", "--force", "-o", tmp_path / "model"
    refusal = study.command("export", *options, status=2)
    assert re.search(f"python:net.*build cannot be exported to ONNX: .*{why}", refusal.err)
    assert len(refusal.err.splitlines()) < 8
    assert not (tmp_path / "model").exists()


def test_a_model_too_large_for_one_file_leaves_the_earlier_export(learned, model, monkeypatch):
    before = {path: path.read_bytes() for path in model.glob("*.*") if path.is_file()}
    monkeypatch.setattr(onnx_file, "MOST_BYTES", 1000)
    with pytest.raises(cryobench.CryobenchError, match=r"unet cannot be .* under 2 GB"):
        cryobench.export(learned.params, "lakes", model, encoder="unet", onnx=True)
    assert {path: path.read_bytes() for path in model.glob("*.*") if path.is_file()} == before
