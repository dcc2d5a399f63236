"""An encoder and a head as one network: built from a `ModelSpec`, and measured without weights."""

import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from cryobench.config.heads import HEAD_KINDS
from cryobench.config.protocols import Trained
from cryobench.config.training import LayerKind
from cryobench.core.errors import CryobenchError, WeightsError
from cryobench.core.hashing import content_key
from cryobench.models.adapters import adapter_parameters, add_adapters, attention_weights
from cryobench.models.encoders.checkpoints import load_strictly, to_be_loaded
from cryobench.models.encoders.contract import shape_problem
from cryobench.models.encoders.declaration import Anatomy, Encoder, is_users
from cryobench.models.encoders.plugins import as_theirs
from cryobench.models.heads import Shapes
from cryobench.models.heads.baselines import Forest
from cryobench.models.layers import as_logits, folded, layers_of, quick_layout, resize, widen
from cryobench.models.spec import ModelSpec

# What the head's tensors are called in stored and exported models.
HEAD_TENSORS = "decoder"

Recall = Callable[["Segmenter", Tensor], Sequence[Tensor]]


class Segmenter(nn.Module):
    """From standardised images to the logits of each pixel.

    Unless all of it is trained, the encoder stays in eval mode, so its batch norm and dropout are
    frozen too. A `borrowed` encoder's weights are in the store already, and are not kept again.
    `recall`, if it is set, gives a frozen encoder's maps in place of running it.
    """

    def __init__(
        self, encoder: nn.Module, head: nn.Module, trained: Trained, borrowed: bool = False
    ) -> None:
        super().__init__()
        self.encoder, self.trained, self.borrowed = encoder, trained, borrowed
        self.add_module(HEAD_TENSORS, head)
        self.reads_image: bool = getattr(head, "reads_image", False)
        self.recall: Recall | None = None
        # Channels last rounds otherwise, so a training in fp32 keeps the paper's layout.
        self.may_reorder = False
        self._frozen: list[nn.Module] = []
        if trained != "all":
            encoder.requires_grad_(False)
            for parameter in adapter_parameters(encoder).values():
                parameter.requires_grad_(True)
        self.train()

    @property
    def head(self) -> nn.Module:
        return getattr(self, HEAD_TENSORS)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.trained != "all":
            self.encoder.eval()
        for layer in self._frozen:
            layer.eval()
        return self

    def freeze(self, kinds: Sequence[LayerKind]) -> None:
        """Keep these layers of the encoder as they are, with batch norm's statistics."""
        self._frozen = [layer.requires_grad_(False) for layer in layers_of(self.encoder, kinds)]
        self.train(self.training)

    def forward(self, images: Tensor) -> Tensor:
        return self.decode(self.encode(images), images)

    def encode(self, images: Tensor) -> Sequence[Tensor]:
        if self.recall:
            return self.recall(self, images)
        is_free = self.may_reorder or torch.is_autocast_enabled(images.device.type)
        if is_free and getattr(self.encoder, "takes_any_layout", False):
            images = images.contiguous(memory_format=quick_layout(images))
        return self.encoder(images)

    def decode(self, maps: Sequence[Tensor], images: Tensor) -> Tensor:
        """Logits in at least fp32, so that bf16 rounds neither the loss nor the sum of windows.

        Unless the head `reads_image`, only the size of `images` matters, and it may hold none.
        """
        logits = self.head(maps, images) if self.reads_image else self.head(maps)
        return resize(as_logits(logits), images.shape[-2:])

    @torch.no_grad()
    def shift(self, offsets: Tensor) -> None:
        """Add to each class's logits, for good."""
        if isinstance(self.head, Forest):
            self.head.prior.mul_((offsets - offsets.mean()).exp())
            return
        layers = (layer for layer in self.head.modules() if isinstance(layer, nn.Conv2d))
        biases = [own.bias for own in layers if own.bias is not None]
        [bias for bias in biases if len(bias) == len(offsets)][-1].add_(offsets)

    @contextmanager
    def inference(self) -> Iterator[None]:
        """Eval mode, and within the block batch norm folded: no weight may change."""
        before, self.may_reorder = self.may_reorder, True
        try:
            with folded(self.eval()):
                yield
        finally:
            self.may_reorder = before

    def learned(self) -> dict[str, Tensor]:
        """What a checkpoint holds: everything, or with a borrowed encoder the head and adapters."""
        if not self.borrowed:
            return self.state_dict()
        adapters = {name: values.detach() for name, values in adapter_parameters(self).items()}
        return self.head.state_dict() | adapters

    @torch.no_grad()
    def load_learned(self, tensors: Mapping[str, Tensor]) -> None:
        adapters = adapter_parameters(self) if self.borrowed else {}
        if absent := adapters.keys() - tensors.keys():
            raise WeightsError(
                f"the stored adapters have no {min(absent)}: the encoder's code has changed"
            )
        for name, parameter in adapters.items():
            parameter.copy_(tensors[name])
        rest = {name: values for name, values in tensors.items() if name not in adapters}
        (self.head if self.borrowed else self).load_state_dict(rest)

    @property
    def parameter_count(self) -> int:
        """Without the adapters, which are merged before the model is used."""
        adapters = adapter_parameters(self).values()
        return sum(p.numel() for p in self.parameters()) - sum(p.numel() for p in adapters)


def build_model(
    encoder: Encoder, spec: ModelSpec, seed: int, first_weights: Mapping[str, Tensor] | None
) -> Segmenter:
    """Also seeds torch, so that the initial weights and what follows depend only on `seed`."""
    _seed(seed, "encoder")
    network = build_encoder(encoder, spec, first_weights).eval()
    with torch.no_grad():
        images = torch.zeros(1, len(spec.encoder.channels), *spec.window)
        maps = (as_theirs(network, "forward", encoder.name) if is_users(encoder) else network)(
            images
        )
    most_maps = HEAD_KINDS[spec.head.kind].most_plain_maps
    if problem := shape_problem(maps, 1, spec.window, most_maps):
        raise CryobenchError(f"{encoder.title} {problem}")
    if spec.adapters:
        _seed(seed, "adapters")
        add_adapters(network, spec.adapters)

    # Its own stream, so that how an encoder is built cannot move the head's initial weights.
    _seed(seed, HEAD_TENSORS)
    head = build_head(images, maps, spec)
    if first_weights and spec.inherits == "encoder and head":
        _load(head, _part(first_weights, HEAD_TENSORS), encoder)
    return Segmenter(network, head, spec.trained, spec.borrows_encoder)


def build_encoder(
    encoder: Encoder, spec: ModelSpec, first_weights: Mapping[str, Tensor] | None
) -> nn.Module:
    with nullcontext() if first_weights is None else to_be_loaded(encoder):
        network = encoder.build(spec.encoder.config)
    # Pretrained weights are those of the encoder as published, and an export's as it was used.
    if first_weights is not None and not spec.inherits:
        _load(network, first_weights, encoder)
    if spec.encoder.is_widened:
        widen(network, [channel.name for channel in spec.encoder.channels])
    if first_weights is not None and spec.inherits:
        _load(network, _part(first_weights, "encoder"), encoder)
    return network


def build_head(
    images: Tensor, maps: Sequence[Tensor], spec: ModelSpec, as_published: bool = False
) -> nn.Module:
    shapes = Shapes(images.shape[1:], [features.shape[1:] for features in maps])
    head = HEAD_KINDS[spec.head.kind]
    builder = (as_published and head.as_published) or head.builder
    build = pkgutil.resolve_name(f"cryobench.models.heads.{builder}")
    return build(shapes, spec.head.width, spec.head.classes)


def _part(tensors: Mapping[str, Tensor], name: str) -> dict[str, Tensor]:
    prefix = f"{name}."
    return {k.removeprefix(prefix): t for k, t in tensors.items() if k.startswith(prefix)}


def _load(module: nn.Module, tensors: Mapping[str, Tensor], encoder: Encoder) -> None:
    try:
        load_strictly(module, tensors)
    except WeightsError as error:
        if encoder.weights and encoder.weights.path:
            raise WeightsError(
                f"{encoder.weights.file} does not fit {encoder.title} as this study builds it: "
                f"{error}. Use the settings that those weights were trained with"
            ) from error
        raise WeightsError(
            f"the stored weights no longer fit {encoder.title}: {error}. "
            f"Run `cryobench weights fetch {encoder.name}` again"
        ) from error


def _seed(seed: int, purpose: str) -> None:
    torch.manual_seed(int(content_key(seed, purpose)[:8], 16))


def anatomy(encoder: Encoder) -> Anatomy:
    config = encoder.trial_config()
    try:
        with torch.device("meta"):
            network = encoder.build(config)
    # Some models need real values even to be built.
    except Exception:
        with torch.random.fork_rng(devices=[]):
            network = encoder.build(config)
    return Anatomy(
        has_attention=any(attention_weights(network)),
        has_batch_norm=bool(layers_of(network, ["batch_norm"])),
        has_depthwise=bool(layers_of(network, ["depthwise"])),
        has_first_stage=bool(layers_of(network, ["first_stage"])),
    )


class ModelSize(NamedTuple):
    """FLOP are for one window's forward pass as published, with a multiply-add as two.
    Adapters have `adapter_parameters` for each unit of their rank."""

    encoder_flop: int
    head_flop: int
    encoder_parameters: int
    head_parameters: int
    adapter_parameters: int


def model_size(encoder: Encoder, spec: ModelSpec) -> ModelSize | None:
    from torch.utils.flop_counter import FlopCounterMode

    try:
        with torch.device("meta"):
            network = build_encoder(encoder, spec, None).eval()
            images = torch.zeros(1, len(spec.encoder.channels), *spec.window)
            with FlopCounterMode(display=False) as encoding:
                maps = [features.detach() for features in network(images)]
            head = build_head(images, maps, spec, as_published=True)
            with FlopCounterMode(display=False) as decoding:
                Segmenter(network, head, "all").eval().decode(maps, images)
    # Some models need real values even to be built.
    except Exception:
        return None
    return ModelSize(
        encoding.get_total_flops(),
        decoding.get_total_flops(),
        sum(parameter.numel() for parameter in network.parameters()),
        sum(parameter.numel() for parameter in head.parameters()),
        sum(sum(getattr(layer, name).shape) for layer, name in attention_weights(network)),
    )
