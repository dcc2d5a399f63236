"""The encoders that a study can name."""

import difflib
from functools import cache

from cryobench.bands import RGB
from cryobench.encoders.declaration import Encoder, Weights, lazy
from cryobench.errors import SettingsError, unknown

TIMM_PREFIX = "timm:"

BUILT_IN = {
    encoder.name: encoder
    for encoder in (
        Encoder(
            name="unet",
            summary="U-Net, trained from scratch",
            build=lazy("unet:build"),
            bands=None,
            input_size=None,
            fixed_size=False,
            decoder="unet",
        ),
        Encoder(
            name="vit",
            summary="ViT-B/16, trained from scratch",
            build=lazy("vit:build"),
            bands=None,
            input_size=224,
            taps=(3, 5, 7, 11),
        ),
    )
}


def find_encoder(name: str) -> Encoder:
    if name.startswith(TIMM_PREFIX):
        return _timm_encoder(name)
    if name not in BUILT_IN:
        raise SettingsError(unknown("encoder", name, [*BUILT_IN, f"{TIMM_PREFIX}<name>"]))
    return BUILT_IN[name]


@cache
def _timm_encoder(name: str) -> Encoder:
    import timm

    model = name.removeprefix(TIMM_PREFIX)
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
    if config.input_size[0] != len(RGB):
        raise SettingsError(f"{name} takes {config.input_size[0]} bands, and only RGB is supported")
    usual_files = ("model.safetensors", "pytorch_model.bin")
    return Encoder(
        name=name,
        summary=f"{model} from timm",
        build=lazy("timm_backbone:build"),
        convert=lazy("timm_backbone:convert"),
        bands=RGB,
        input_size=config.input_size[-1],
        fixed_size=config.fixed_input_size,
        weights=Weights(
            config.hf_hub_id, (config.hf_hub_filename,) if config.hf_hub_filename else usual_files
        ),
        licence=config.license or "",
    )
