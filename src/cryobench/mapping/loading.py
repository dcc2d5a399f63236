"""Open an exported model."""

import math
from typing import cast, get_args

import torch

from cryobench.config.training import Precision
from cryobench.core.band_kinds import FLIPS_FALSIFY, may_flip
from cryobench.core.errors import SettingsError, WeightsError, unknown
from cryobench.core.progress import log
from cryobench.experiment.exports import (
    CODE,
    TENSORS,
    File,
    ModelRecord,
    of_member,
    open_export,
    read_export_tensors,
)
from cryobench.inference.committee import together
from cryobench.inference.devices import Arithmetic, choose_device
from cryobench.inference.inputs import Inputs
from cryobench.inference.windows import Predictor
from cryobench.mapping.model import Model
from cryobench.mapping.scene_pass import UNFIT
from cryobench.models.encoders import user_code
from cryobench.models.encoders.declaration import Encoder
from cryobench.models.encoders.registry import find_encoder, select_forms
from cryobench.models.segmenter import Segmenter, build_model
from cryobench.storage.folder import FolderStore

# On a CPU a larger batch is no quicker, and would take most of the memory.
CPU_PIXELS_AT_ONCE = 2**18


def load_model(
    folder: File,
    device: str = "auto",
    precision: str | None = None,
    *,
    trust_code: bool = False,
    flips: bool | None = None,
    calibrated: bool = True,
) -> Model:
    """Open a folder that `export` wrote, ready to predict.

    Args:
        folder: The exported model.
        device: "cpu", "cuda", "cuda:<number>" or "mps". "auto" takes a GPU if there is one.
        precision: "fp32", "tf32" or "bf16". By default, that of its training.
        trust_code: Allow a model whose encoder is `python:FILE:FUNCTION`. Building it runs the
            Python files in its folder, so read them first.
        flips: Predict each window in every flip and quarter turn, and average them. By default
            that is done if it was for the model's test score.
        calibrated: Give calibrated probabilities, if the export has a calibration. False gives the
            network's own. The classes are the same either way.

    Returns:
        A `Model`, whose `predict` gives arrays and whose `write_map` writes files.

    Raises:
        CryobenchError: The folder holds no model or a damaged one, the encoder's package is not
            installed, or the device is absent.

    Example:
        model = cryobench.load_model("model", device="cpu")
        made = model.write_map("scenes/new.tif", "maps", areas=True)
        print(made.area_km2)
    """
    if precision not in (None, *get_args(Precision)):
        raise SettingsError(unknown("precision", precision, get_args(Precision)))
    files, record = open_export(folder)
    if flips and not may_flip(record.meanings):
        raise SettingsError(f"--flips: {FLIPS_FALSIFY}")
    spec, trained_with, chosen = record.spec.model, record.spec.optimisation, choose_device(device)
    arithmetic = Arithmetic(chosen, cast(Precision, precision or trained_with.precision))
    batch_size = trained_with.batch_size
    if chosen.type == "cpu":
        batch_size = min(batch_size, max(1, CPU_PIXELS_AT_ONCE // math.prod(spec.window)))
    encoder, tensors = _encoder(files, record, trust_code), read_export_tensors(files, record)
    members = [
        Predictor(
            _network(files, record, encoder, of_member(tensors, number)).to(chosen),
            Inputs(spec.encoder.channels, normalisation, spec.window),
            batch_size,
            arithmetic,
        )
        for number, normalisation in enumerate([record.normalisation, *record.other_members])
    ]
    for reason in record.unfit:
        log.warning("%s", UNFIT.format(reason))
    predictor = together(members, record.inference.flips if flips is None else flips)
    calibration = record.calibration if calibrated else None
    return Model(record, predictor, calibration.temperature if calibration else 1.0)


def _encoder(files: FolderStore, record: ModelRecord, trust_code: bool) -> Encoder:
    spec = record.spec.model.encoder
    if spec.name.startswith(user_code.PREFIX):
        if not trust_code:
            raise SettingsError(
                f"this model is built by the Python code in {files.address(CODE)}, which could do "
                "anything. Read it, and then give --trust-code, or trust_code=True in Python"
            )
        encoder = user_code.exported_encoder(spec.name, files.folder / CODE)
    else:
        try:
            found = find_encoder(spec.name, description=spec.architecture)
            [encoder] = select_forms(found, spec.variant or None)
        except SettingsError as error:
            package = record.package or "the package of the model's encoder"
            raise SettingsError(f"install {package}: {error}") from error
    if encoder.version != spec.version:
        is_here = spec.name.startswith(user_code.PREFIX)
        code = f"{encoder.name} in {files.address(CODE)}" if is_here else encoder.name
        log.warning("the code of %s has changed since training, and its maps may too", code)
    return encoder


def _network(
    files: FolderStore, record: ModelRecord, encoder: Encoder, tensors: dict[str, torch.Tensor]
) -> Segmenter:
    # Building seeds torch, which is the caller's to do.
    with torch.random.fork_rng(devices=[]):
        network = build_model(encoder, record.spec.model.merged, seed=0, first_weights=None)
    try:
        network.load_state_dict(tensors)
    except RuntimeError as error:
        advice = f". It was exported with {record.package}" if record.package else ""
        raise WeightsError(
            f"{files.address(TENSORS)} no longer fits {encoder.title}{advice}"
        ) from error
    return network
