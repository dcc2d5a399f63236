"""An exported model's README, and the commands that a reader can paste to export and use it."""

import os
import re
import shlex
from functools import cache
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from cryobench.core import __version__
from cryobench.core.bands import describe_in_words, flags_in_force
from cryobench.datasets.declaration import SceneFiles
from cryobench.experiment.data import IngestedDataset
from cryobench.experiment.grid import Cell
from cryobench.experiment.study import Study
from cryobench.exporting.choosing import Pick
from cryobench.exporting.methods import Methods
from cryobench.geo.assets import is_url
from cryobench.inference.exports import ModelRecord, input_bands, scene_bands
from cryobench.models.encoders import plugins
from cryobench.models.encoders.declaration import Weights
from cryobench.render.tables import markdown
from cryobench.render.words import bias_of_class, title_of

TASK = "image-segmentation"
_PLAIN_RASTERS = (".tif", ".tiff", ".png", ".jpg", ".jpeg", ".npy")


def model_folder(dataset: str, ending: str = "") -> str:
    return re.sub(r"[^\w.-]+", "-", f"model-{dataset}-{ending}").strip("-")


def export_command(study: Study, dataset: str, folder: str, *options: str) -> str:
    changes = (word for change in study.overrides for word in ("--set", change))
    params = _as_argument(study.params or Path("params.yaml"))
    words = "export", params, *changes, "--dataset", dataset, *options, "-o", folder
    return shlex.join(["cryobench", *words])


def options_for(study: Study, cell: Cell) -> list[str]:
    """Those with which `export` gives this cell's model."""
    options = ["--encoder", cell.encoder]
    options += ["--protocol", cell.protocol.name] * (len(study.protocols) > 1)
    return options + ["--seed", str(cell.seed)] * (len(study.settings.grid.seeds) > 1)


def predict_command(study: Study, data: IngestedDataset, folder: str | Path, has_code: bool) -> str:
    # Two datasets may have scenes of one name.
    maps = model_folder(data.dataset.name).replace("model", "maps", 1)
    words = _model_and_scene(study, data, folder, has_code)
    return shlex.join(["cryobench", "predict", *words, "--areas", "-o", maps])


def suggest_command(study: Study, data: IngestedDataset, folder: str, has_code: bool) -> str:
    words = _model_and_scene(study, data, folder, has_code)
    return shlex.join(["cryobench", "suggest", *words, "-n", "20", "-o", "next.gpkg"])


def _model_and_scene(
    study: Study, data: IngestedDataset, folder: str | Path, has_code: bool
) -> list[str]:
    """A file that the model was trained on, where `predict` can read those."""
    manifest, start = data.manifest, study.params.parent if study.params else Path()
    source = manifest.sources[0]
    is_plain = source.file.lower().endswith(_PLAIN_RASTERS)
    files = manifest.example or (SceneFiles(images=(source.file,)) if is_plain else None)

    derivation = manifest.origin and manifest.origin.derivation
    unused = derivation.unused if derivation else ()

    def located(file: str) -> str:
        return file if is_url(file) else _as_argument(start / file)

    words = list(map(located, files.images)) if files else ["YOUR_SCENE.tif"]
    words += ["--stack"] * (len(words) > 1)
    if files and source.file.lower().endswith(".npy"):
        words += ["--frames"] * (sum(other.file == source.file for other in manifest.sources) > 1)
    if not (files and files.is_product):
        words += ["--bands", ",".join(derivation.read if derivation else manifest.bands)]
    for name, file in files.layers.items() if files else ():
        words += ["--layer", f"{name}={located(file)}"] * (name not in unused)
    if files and files.cloud_mask:
        words += ["--cloud-mask", located(files.cloud_mask)]
    if source.pixel_metres:
        words += ["--pixel-size", f"{source.pixel_metres:g}"]
    return [_as_argument(Path(folder)), *words, *["--trust-code"] * has_code]


def _as_argument(path: Path) -> str:
    """A name that starts with a dash would be read as an option."""
    return f"{os.curdir}/{path}" if str(path).startswith("-") else str(path)


class _Verbatim(str):
    """Text for a block of code, where Markdown escapes nothing."""


@cache
def _environment() -> Environment:
    return Environment(
        loader=PackageLoader("cryobench"),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
        finalize=lambda value: value if isinstance(value, _Verbatim) else markdown(str(value)),
    )


def hub_header(record: ModelRecord, weights: Weights | None, is_synthetic: bool) -> str:
    """What the Hugging Face Hub reads. It would show a score without its warnings, so only a score
    that has none is there."""
    from huggingface_hub import EvalResult, ModelCardData

    dataset, scores = record.provenance["dataset"], []
    if "test_miou" in record.scores and not (record.warnings or record.unfit or is_synthetic):
        miou = round(record.scores["test_miou"], 2)
        scores = [EvalResult(TASK, dataset, dataset, "mean_iou", miou, dataset_split="test")]
    return ModelCardData(
        library_name="cryobench",
        pipeline_tag=TASK,
        tags=["cryosphere", "earth-observation"],
        # Those of its weights and of its data together, which the card lists.
        license="other",
        base_model=(weights and weights.hub) or None,
        model_name=title_of(record) if scores else None,
        eval_results=scores or None,
    ).to_yaml()


def _onnx_lines(record: ModelRecord) -> dict[str, object]:
    """For the card's script. Its file has the bands of training, and then any layers and slopes."""
    wanted, rules = scene_bands(record), record.values
    stored = ((record.origin and record.origin.derivation) or wanted).read
    used = [stored.index(band) for band in wanted.read]
    added = len(input_bands(record)) - len(used)

    def declared(numbers: tuple[float, ...] | None, tag: str, neutral: int) -> _Verbatim:
        own = numbers and [numbers[index % len(numbers)] for index in used] + [neutral] * added
        return _Verbatim(f"np.array({own})" if own else f"np.take(scene.{tag}, bands)")

    return {
        "inputs": input_bands(record),
        "in_file": (*stored, *input_bands(record)[len(used) :]),
        "bands": _Verbatim(used + list(range(len(stored), len(stored) + added))),
        "fills": _Verbatim("".join(f", {number}" for number in rules.nodata or ())),
        "scale": declared(rules.scale, "scales", 1),
        "offset": declared(rules.offset, "offsets", 0),
    }


def model_card(
    study: Study, picked: Pick, record: ModelRecord, folder: Path, has_onnx: bool
) -> str:
    has_code = record.spec.model.encoder.name.startswith(plugins.PREFIX)
    is_synthetic = study.settings.report.synthetic
    methods = Methods(study, picked.results)
    paragraph = methods.of_export(picked, bool(record.calibration))
    command = predict_command(study, picked.jobs[0].data.whole, folder, has_code)
    return (
        _environment()
        .get_template("model_card.md")
        .render(
            model=record,
            title=title_of(record),
            header=_Verbatim(hub_header(record, picked.jobs[0].encoder.weights, is_synthetic)),
            onnx=_onnx_lines(record) if has_onnx else None,
            biases=[bias_of_class(record.area_bias, name) for name in record.classes],
            seen=describe_in_words(record.spec.model.encoder.channels, record.band_labels),
            flags=flags_in_force(
                record.origin.clouds if record.origin else None, has_own_mask=False
            ),
            has_code=has_code,
            is_synthetic=is_synthetic,
            command=_Verbatim(command),
            methods=_Verbatim(paragraph.rstrip()),
            references=_Verbatim(methods.cited.bibtex()),
            unchecked=methods.cited.unchecked_note(),
            version=__version__,
        )
    )
