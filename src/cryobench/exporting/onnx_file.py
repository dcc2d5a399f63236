"""A model as one ONNX file, which is checked against torch.

torch traces one window, at its fixed size, so an encoder need not allow for other sizes. A loop
in the file slides that window over the image as a map does. So an image may have any size, and
gets the same probabilities as from `Model.predict`.
"""

import io
import json
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from importlib.resources import files
from string import Template

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes

from cryobench.core.errors import CryobenchError
from cryobench.core.text import shortened
from cryobench.inference.exports import UNFIT, ModelRecord
from cryobench.inference.standalone import Standalone

OPSET = 18
# Protobuf's limit, less some room for the graph.
MOST_BYTES = 2**31 - 2**25
# Of the mean difference in probability. Not of the largest, because rounding can put a pixel on
# the other side of a tree's threshold.
TOLERANCE = 1e-4


class NotExportableError(CryobenchError):
    def __init__(self, record: ModelRecord, why: str) -> None:
        name = record.provenance["encoder"]
        super().__init__(f"{name} cannot be exported to ONNX: {why}. Export it without --onnx")


def require_room(record: ModelRecord, weight_bytes: int) -> None:
    if weight_bytes > MOST_BYTES:
        size = f"its weights take {weight_bytes / 2**30:.2f} GB"
        raise NotExportableError(record, f"{size}, and one file holds under 2 GB")


def onnx_file(model: Standalone, record: ModelRecord) -> bytes:
    """It has been run, and has given what torch gives."""
    image = _trial_image(model, record)
    with torch.no_grad():
        expected = model(torch.from_numpy(image)).numpy()
    try:
        with _quietly():
            content = _graph(model, record).SerializeToString()
        found = _run(content, image)
    # torch, protobuf and onnxruntime each have errors of their own, with no common root.
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise NotExportableError(record, shortened(cause, 300)) from error
    # A pixel that has no data in only one of the two is as wrong as can be.
    difference = np.abs(np.nan_to_num(found, nan=-1) - np.nan_to_num(expected, nan=-1)).mean()
    if difference > TOLERANCE:
        raise NotExportableError(
            record, f"its probabilities would differ from torch's by {difference:.2g} on average"
        )
    return content


def _graph(model: Standalone, record: ModelRecord) -> onnx.ModelProto:
    height, width = model.window.size
    example = torch.zeros(1, len(model.bands), height, width)
    with torch.no_grad():
        program = torch.onnx.export(model.window, (example,), opset_version=OPSET, verbose=False)
    assert program
    traced = program.model.graph
    text = Template(files("cryobench.templates").joinpath("windows.onnxtxt").read_text("utf-8"))
    whole = ir.from_onnx_text(
        text.substitute(
            opset=OPSET,
            bands=len(model.bands),
            classes=len(record.classes),
            depth=len(record.classes) + 1,
            height=height,
            width=width,
            overlap=f"{model.overlap:.17f}",
        )
    )
    [call] = (node for node in whole.graph.all_nodes() if node.op_type == "Window")
    body, nodes, weights = call.graph, list(traced), list(traced.initializers.values())
    assert isinstance(body, ir.Graph)
    [result] = traced.outputs
    traced.outputs.clear()
    traced.initializers.clear()
    traced.remove(nodes)
    ir.convenience.replace_all_uses_with(traced.inputs, list(filter(None, call.inputs)))
    # Apart from the loop's names.
    for value in (*weights, *(value for node in nodes for value in node.outputs)):
        value.name = f"window.{value.name}"
    ir.convenience.replace_nodes_and_values(body, call, [call], nodes, call.outputs, [result])
    for weight in weights:
        body.register_initializer(weight)
    whole.opset_imports.update(traced.opset_imports)
    # Stack traces would tell the paths on this machine to all who get the file.
    passes.ClearMetadataAndDocStringPass()(whole)
    passes.DeduplicateHashedInitializersPass(size_limit=MOST_BYTES)(whole)
    told = [*map(UNFIT.format, record.unfit), *record.warnings]
    whole.metadata_props.update(
        bands=json.dumps(model.bands), classes=json.dumps(record.classes), warnings=json.dumps(told)
    )
    return ir.to_proto(whole)


def _trial_image(model: Standalone, record: ModelRecord) -> np.ndarray:
    """Noise like the training data, with a gap. It takes two windows, and fills neither."""
    height, width = model.window.size
    rng = np.random.default_rng(0)
    each = zip(record.bands, record.normalisation.mean, record.normalisation.std, strict=True)
    moments = {band: (mean, std) for band, mean, std in each}
    size = height + height // 3, width - 1
    image = np.stack([rng.normal(*moments.get(band, (1, 0.3)), size) for band in model.bands])
    image[0, :3, :5] = np.nan
    return image[None].astype(np.float32)


def _run(content: bytes, image: np.ndarray) -> np.ndarray:
    # Or it would report to its maker. It reads this as it is imported.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    return session.run(None, {"image": image})[0]


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter logs, warns and prints of its own insides."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
