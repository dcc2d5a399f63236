"""A vision model of transformers, as up to four feature maps."""

import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from cryobench.core.errors import SettingsError, WeightsError
from cryobench.models.encoders.declaration import EncoderConfig
from cryobench.models.encoders.families.parts import State, tensors_in, whole_patches
from cryobench.models.layers import resize

LEVELS = 4
# A class token, a distillation token and some registers.
MOST_LEADING_TOKENS = 10


class HubBackbone(nn.Module):
    """Through transformers' own backbone class if there is one. A plain ViT has none, and gives
    its hidden states."""

    def __init__(self, model: Any, taps: tuple[int, ...]) -> None:
        super().__init__()
        self.model, self.taps = model, taps
        self.accepts = set(inspect.signature(model.forward).parameters)
        self.is_backbone = type(model.config) in transformers.MODEL_FOR_BACKBONE_MAPPING
        _keep_published_names(self)

    def forward(self, images: Tensor) -> list[Tensor]:
        config = self.model.config
        if self.taps:
            images = whole_patches(images, config.patch_size)
        if self.is_backbone:
            return list(self.model(images).feature_maps)
        options: dict[str, Any] = {"output_hidden_states": True}
        if "interpolate_pos_encoding" in self.accepts:
            options["interpolate_pos_encoding"] = True
        elif self.taps:
            images = resize(images, (config.image_size,) * 2)
        if not self.taps:
            return list(self.model(images, **options).hidden_states[-LEVELS:])
        rows, cols = (side // config.patch_size for side in images.shape[-2:])
        if "noise" in self.accepts:
            # A masked autoencoder sorts its patches by this, and would otherwise shuffle them.
            options["noise"] = torch.arange(rows * cols).to(images).expand(len(images), -1)
        states = self.model(images, **options).hidden_states
        if not 0 <= states[0].shape[1] - rows * cols <= MOST_LEADING_TOKENS:
            raise SettingsError(f"the tokens of {config.model_type} are not a grid of patches")
        patches = (states[tap + 1][:, -rows * cols :] for tap in self.taps)
        return [tokens.unflatten(1, (rows, cols)).movedim(-1, 1) for tokens in patches]


def _keep_published_names(backbone: HubBackbone) -> None:
    """transformers renames tensors between its releases, but goes on reading the Hub's names. So
    the state dict has those, and what is stored outlives an upgrade."""
    own = backbone.model.state_dict()
    names = {id(tensor): name for name, tensor in own.items()}
    published = revert_weight_conversion(backbone.model, dict(own))
    renames = {names[id(t)]: name for name, t in published.items() if id(t) in names}

    def rename(state: State, prefix: str, table: dict[str, str]) -> None:
        moves = {f"{prefix}model.{old}": f"{prefix}model.{new}" for old, new in table.items()}
        state.update({new: state.pop(old) for old, new in moves.items() if old in state})

    back = {new: old for old, new in renames.items()}
    backbone.register_state_dict_post_hook(lambda _, s, prefix, __: rename(s, prefix, renames))
    backbone.register_load_state_dict_pre_hook(lambda _, s, prefix, *__: rename(s, prefix, back))


def _blueprint(config: EncoderConfig) -> tuple[Any, Any, dict[str, Any]]:
    """The model's class, its configuration, and the other arguments of its constructor."""
    fields = json.loads(config.architecture)
    kind = fields.pop("model_type")
    if kind not in transformers.CONFIG_MAPPING:
        raise SettingsError(f"transformers {transformers.__version__} has no model '{kind}'")
    fields |= {"mask_ratio": 0.0} if "mask_ratio" in fields else {}
    settings: Any = transformers.CONFIG_MAPPING[kind](**fields)
    if type(settings) in transformers.MODEL_FOR_BACKBONE_MAPPING:
        stages = range(1, len(settings.stage_names))
        settings.out_indices = [tap + 1 for tap in config.taps] or list(stages)[-LEVELS:]
        settings.reshape_hidden_states = True
        return transformers.MODEL_FOR_BACKBONE_MAPPING[type(settings)], settings, {}
    model: Any = transformers.MODEL_MAPPING[type(settings)]
    pools = "add_pooling_layer" in inspect.signature(model.__init__).parameters
    return model, settings, {"add_pooling_layer": False} if pools else {}


def build(config: EncoderConfig) -> nn.Module:
    model, settings, arguments = _blueprint(config)
    return HubBackbone(model(settings, **arguments), config.taps)


def convert(checkpoint: Any, config: EncoderConfig) -> State:
    model, settings, arguments = _blueprint(config)
    with _quietly():
        loaded, report = model.from_pretrained(
            None,
            config=settings,
            state_dict=tensors_in(checkpoint),
            dtype=torch.float32,
            output_loading_info=True,
            **arguments,
        )
    # A pyramid's backbone class adds a plain norm after each stage, which no checkpoint holds.
    if missing := sorted(key for key in report["missing_keys"] if "hidden_states_norms" not in key):
        raise WeightsError(f"tensors missing: {len(missing)} ({', '.join(missing[:3])})")
    # A fresh model, so that the names do not depend on how this one happened to be loaded.
    fresh = model(settings, **arguments)
    fresh.load_state_dict(loaded.state_dict())
    return HubBackbone(fresh, config.taps).state_dict()


@contextmanager
def _quietly() -> Iterator[None]:
    """transformers would print a bar, and a table of the classifier's tensors that it left out."""
    logging = transformers.logging
    verbosity, had_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bar:
            logging.enable_progress_bar()
