"""The encoders that a study can name."""

import difflib
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

from cryobench.core.bands import RGB
from cryobench.core.errors import SettingsError, unknown
from cryobench.models.encoders import hugging_face, plugins
from cryobench.models.encoders.catalogue import BUILT_IN, EIGHT_BIT
from cryobench.models.encoders.declaration import Encoder, Statistics, Weights, lazy
from cryobench.models.remembering import remembered

TIMM_PREFIX = "timm:"
# The names that stand for many encoders.
FAMILIES = {
    "timm:<name>": "any pretrained timm backbone, such as timm:resnet18.a1_in1k; takes B4 B3 B2",
    "hf:<repository>[@revision]": "a vision backbone of transformers, such as "
    "hf:facebook/dinov2-small; takes B4 B3 B2",
    "python:<file or module>:<function>": "your own, such as python:my_net.py:build; takes the "
    "dataset's bands",
}


def encoder_names() -> list[str]:
    return list(dict.fromkeys([*BUILT_IN, *plugins.plugin_names()]))


def find_encoder(
    name: str,
    root: Path = Path(),
    options: Mapping[str, float] | None = None,
    description: str = "",
) -> Encoder:
    """The declaration behind a name. `root` and `options` are for a `python:` encoder, which
    takes any option, and `description` spares an `hf:` one the Hub."""
    if name.startswith(plugins.PREFIX):
        return plugins.python_encoder(name, root, options or {})
    if name.startswith(hugging_face.PREFIX):
        return hugging_face.hub_encoder(name, description)
    if name.startswith(TIMM_PREFIX):
        return _timm_encoder(name)
    if name in plugins.plugin_names():
        if name in BUILT_IN:
            raise SettingsError(
                f"a plug-in takes the name of the built-in encoder {name}; rename it"
            )
        return plugins.load_plugin(name)
    if name not in BUILT_IN:
        valid = [*encoder_names(), *FAMILIES]
        raise SettingsError(unknown("encoder", name, valid))
    return BUILT_IN[name]


def select_forms(encoder: Encoder, variant: str | None) -> list[Encoder]:
    """The named variant, or all of them."""
    forms = encoder.forms()
    if variant is None:
        return forms
    if not encoder.variants:
        raise SettingsError(f"{encoder.name} has no variants")
    if variant not in (names := [form.variant for form in forms]):
        raise SettingsError(unknown("variant", variant, names))
    return [forms[names.index(variant)]]


def _timm_config(model: str) -> dict[str, Any]:
    import timm

    try:
        config = timm.get_pretrained_cfg(model) if timm.is_model(model) else None
    except RuntimeError:
        config = None
    if config is None or not config.hf_hub_id:
        close = difflib.get_close_matches(model, timm.list_pretrained(), n=5, cutoff=0.4)
        raise SettingsError(
            f"timm has no pretrained model '{model}' on the Hugging Face Hub. The nearest names "
            f"are: {', '.join(close) or 'none'}. timm.list_pretrained() gives all the valid ones"
        )
    return config.to_dict(remove_null=False)


@cache
def _timm_encoder(name: str) -> Encoder:
    model = name.removeprefix(TIMM_PREFIX)
    config = remembered(partial(_timm_config, model), name)
    bands, _, side = config["input_size"]
    if bands != len(RGB):
        raise SettingsError(f"{name} takes {bands} bands, and only RGB is supported")
    return Encoder(
        name=name,
        summary=f"{model} from timm",
        build=lazy("timm_backbone:build"),
        convert=lazy("timm_backbone:convert"),
        bands=RGB,
        input_size=side,
        fixed_size=config["fixed_input_size"],
        weights=Weights(
            config["hf_hub_filename"] or "model.safetensors",
            hub=config["hf_hub_id"],
            fallback_file="pytorch_model.bin",
        ),
        statistics=Statistics(
            tuple(255 * value for value in config["mean"]),
            tuple(255 * value for value in config["std"]),
            EIGHT_BIT,
        ),
        licence=config["license"] or "",
    )
