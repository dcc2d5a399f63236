"""Declare a vision backbone of transformers from its repository's configuration.

Only JSON and tensors are read from a repository. None of its code is ever run.
"""

import json
import re
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from cryobench.core.bands import RGB
from cryobench.core.errors import SettingsError, WeightsError
from cryobench.core.hashing import content_key
from cryobench.models.encoders.catalogue import EIGHT_BIT
from cryobench.models.encoders.declaration import Encoder, Statistics, Weights, lazy, usual_taps
from cryobench.storage.downloads import DownloadError

PREFIX = "hf:"
INSTALL = "In cryobench's folder, run: pip install '.[hf]'"
USUAL_SIZE = 224
MOMENTS = ("image_mean", "image_std")
# A classifier's labels, and whatever could name code: attention may be a kernel on the Hub.
_NOT_ARCHITECTURE = re.compile(
    "_.*|.*_implementation|auto_map|custom_pipelines|(use|allow_all)_kernels|quantization_config|architectures|id2label"
    "|label2id|transformers_version|(torch_)?dtype|out_features|out_indices|stage_names"
)


def hub_encoder(name: str, description: str = "") -> Encoder:
    """A pod or an exported model brings the `description`, and then the Hub is not asked."""
    try:
        package = f"transformers {version('transformers')}"
    except PackageNotFoundError:
        raise SettingsError(f"{name} needs transformers, which is an extra. {INSTALL}") from None
    repository, revision = _place(name)
    config = json.loads(description or describe_repository(name), object_hook=_architecture_only)
    moments = [tuple(255 * value for value in config.pop(key, ())) for key in MOMENTS]
    is_plain = "patch_size" in config and not {"depths", "hidden_sizes"} & config.keys()
    depth = config.get("num_hidden_layers", 0) if is_plain else 0
    return Encoder(
        name=name,
        summary=f"{repository} from transformers",
        build=lazy("hub_backbone:build"),
        convert=lazy("hub_backbone:convert"),
        bands=RGB,
        input_size=USUAL_SIZE,
        fixed_size=False,
        taps=usual_taps(depth) if depth else (),
        depth=depth,
        weights=Weights(
            "model.safetensors",
            hub=repository,
            revision=revision,
            fallback_file="pytorch_model.bin",
        ),
        statistics=Statistics(moments[0], moments[1], EIGHT_BIT) if all(moments) else None,
        licence=f"see https://huggingface.co/{repository}",
        version=content_key(config),
        architecture=json.dumps(config, sort_keys=True),
        package=package,
    )


def describe_repository(name: str) -> str:
    """As JSON: the model's architecture, and the statistics of its pre-training."""
    return json.dumps(_architecture(name, *_place(name)) | _moments(*_place(name)))


def _place(name: str) -> tuple[str, str]:
    repository, _, revision = name.removeprefix(PREFIX).partition("@")
    if not re.fullmatch(r"[\w.-]+(/[\w.-]+)?", repository):
        raise SettingsError(f"write {name} as hf:OWNER/MODEL or hf:OWNER/MODEL@REVISION")
    return repository, revision


def _architecture(name: str, repository: str, revision: str) -> dict[str, Any]:
    try:
        config = _read(repository, revision, "config.json")
    except (DownloadError, ValueError) as error:
        raise SettingsError(
            f"the configuration of {name} cannot be read from the Hugging Face Hub: {error}. "
            "Check the name, the revision and the network"
        ) from error
    kind = config.get("model_type", "")
    if "auto_map" in config and not _is_known(kind):
        raise SettingsError(
            f"{name} needs code from its repository, which cryobench never runs. If you trust it, "
            "load it in a function of your own, and name that as python:FILE:FUNCTION"
        )
    # CLIP and its kin hold a text tower too.
    if tower := config.get("vision_config"):
        config = tower | {"model_type": f"{kind}_vision_model"}
    is_vision = {"patch_size", "depths", "hidden_sizes"} & config.keys()
    if not (kind and is_vision) or kind.startswith("timm") or "backbone" in config:
        raise SettingsError(
            f"{name} is not a vision backbone of transformers (its model_type is '{kind}'). "
            "For a model of timm's, write timm:NAME"
        )
    if config.get("num_channels", len(RGB)) != len(RGB):
        raise SettingsError(
            f"{name} takes {config['num_channels']} bands, and only RGB is supported"
        )
    return _architecture_only(config)


def _architecture_only(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if not _NOT_ARCHITECTURE.fullmatch(key)}


def _is_known(kind: str) -> bool:
    from transformers import CONFIG_MAPPING

    return kind in CONFIG_MAPPING


def _moments(repository: str, revision: str) -> dict[str, list[float]]:
    try:
        found = _read(repository, revision, "preprocessor_config.json")
        return {key: list(found[key]) for key in MOMENTS}
    # They are needed only for `normalisation: pretraining`, which says so if they are lacking.
    except (DownloadError, ValueError, KeyError, TypeError):
        return {}


def _read(repository: str, revision: str, file: str) -> dict[str, Any]:
    """From the Hub's cache if it is there, so that `plan` is quick and works offline."""
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(repository, file, revision=revision or None)
    if cached is not None and not isinstance(cached, str):
        raise DownloadError(f"{repository} has no {file}")
    path = Path(cached) if cached else from_hub(Weights(file, hub=repository, revision=revision))
    return json.loads(path.read_bytes())


def from_hub(weights: Weights) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    for file in filter(None, (weights.file, weights.fallback_file)):
        try:
            return Path(hf_hub_download(weights.hub, file, revision=weights.revision or None))
        except RemoteEntryNotFoundError:
            continue
        # The Hub's client lets the errors of its HTTP library through.
        except Exception as error:
            raise DownloadError(_cause(error)) from error
    raise DownloadError(f"{weights.hub} has no {weights.file}")


def files_of(name: str, patterns: list[str]) -> Path:
    """A folder in the Hub's cache with some of a repository's files, all of one revision."""
    from huggingface_hub import snapshot_download

    repository, revision = _place(name)
    try:
        return Path(
            snapshot_download(repository, revision=revision or None, allow_patterns=patterns)
        )
    except Exception as error:
        raise WeightsError(
            f"{name} cannot be fetched from the Hugging Face Hub: {_cause(error)}. Check the name, "
            "the revision and the network. For a private one, run `hf auth login`"
        ) from error


def _cause(error: Exception) -> str:
    return str(error).strip().split("\n")[0].split(". ")[0].rstrip(".") or type(error).__name__
