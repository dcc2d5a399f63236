"""What defines a model: an encoder, a head, and what is trained. It needs no torch."""

from typing import Literal, Self

from pydantic import BaseModel

from cryobench.config.protocols import Trained
from cryobench.core.bands import RGB, Channel
from cryobench.core.hashing import content_key
from cryobench.models.encoders.declaration import EncoderConfig


class EncoderSpec(BaseModel, frozen=True):
    """An encoder as one model uses it: its code, its first weights, and what it is fed.

    `weights_sha256` is of the checkpoint and `tensors_sha256` of its conversion. `is_widened`
    says that an RGB encoder's first layer takes all the channels.
    """

    name: str
    version: str
    variant: str
    options: dict[str, float]
    weights_sha256: str | None
    tensors_sha256: str | None
    channels: tuple[Channel, ...]
    taps: tuple[int, ...]
    width: int
    architecture: str = ""
    is_widened: bool = False

    @property
    def config(self) -> EncoderConfig:
        """What the encoder's builder is given."""
        bands = RGB if self.is_widened else tuple(channel.name for channel in self.channels)
        wavelengths = tuple(c.wavelength for c in self.channels if c.wavelength)
        return EncoderConfig(
            *(self.name, self.variant, bands, self.taps, self.options, wavelengths, self.width),
            architecture=self.architecture,
        )


class HeadSpec(BaseModel, frozen=True):
    """A head as one model uses it.

    `kind` is that of a declaration in models/heads/catalogue.py.
    """

    kind: str
    width: int
    classes: int


class AdapterSpec(BaseModel, frozen=True):
    """The size and the strength of low-rank adapters."""

    rank: int
    alpha: float


class ModelSpec(BaseModel, frozen=True):
    """All that is needed to build a model. `window` is the size of its input.

    `inherits` says how much of it starts as a model that was exported earlier.
    """

    encoder: EncoderSpec
    head: HeadSpec
    trained: Trained
    window: tuple[int, int]
    adapters: AdapterSpec | None = None
    inherits: Literal["encoder", "encoder and head"] | None = None

    @property
    def borrows_encoder(self) -> bool:
        """The encoder's weights stay as the store has them, so a training need not keep them."""
        return self.trained != "all" and self.encoder.weights_sha256 is not None

    @property
    def merged(self) -> Self:
        """The same model once its adapters are folded into the encoder."""
        update = {"trained": "head", "adapters": None} if self.adapters else {}
        return self.model_copy(update=update)

    @property
    def architecture_key(self) -> str:
        """Equal for models that differ only in their weights, and so cost the same to run."""
        encoder = self.encoder.model_dump(exclude={"weights_sha256", "tensors_sha256", "channels"})
        bands = [channel.name for channel in self.encoder.channels]
        return content_key(encoder, bands, self.head.model_dump(), self.window)
