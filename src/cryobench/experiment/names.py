"""What people call a model, as in "ResNet-18, fine-tuned". Files for programs keep its label."""

import re
from collections import Counter
from collections.abc import Mapping

from cryobench.config.protocols import Protocol
from cryobench.experiment.setups import Setup
from cryobench.models.encoders.catalogue import BUILT_IN

# The architectures of timm and transformers whose usual spelling differs from their identifier.
_SPELLINGS = {
    r"resnet-?(\d+)": "ResNet-{}",
    r"dinov2-(small|base|large|giant)": "DINOv2 {}",
    r"vit_(small|base|large|giant)_patch14_dinov2": "DINOv2 {}",
    r"vit[_-](tiny|small|base|large)[_-]patch(\d+)[_-]\d+": "ViT-{initial}/{1}",
    r"convnext[_-](tiny|small|base|large)(?:-224)?": "ConvNeXt-{initial}",
}
_TRAINED = {"head": "frozen", "adapters": "with LoRA", "all": "fine-tuned"}


def encoder_names(encoders: Mapping[str, str]) -> dict[str, str]:
    """By label, from the name of the encoder behind each. Those that would share a name keep
    their labels, as does one that the user has named."""
    names = {}
    for label, own in encoders.items():
        given, random, _ = label.partition(" (random weights)")
        names[label] = _spelt(own) + random if given == own else label
    taken = Counter(text for pair in names.items() for text in {*pair})
    return {label: name if taken[name] == 1 else label for label, name in names.items()}


def _spelt(name: str) -> str:
    if name in BUILT_IN:
        return BUILT_IN[name].summary.partition(",")[0]
    if not (found := re.match(r"timm:([^.]+)|hf:.*/([^@]+)", name)):
        return name
    stem = found[1] or found[2]
    for pattern, form in _SPELLINGS.items():
        if size := re.fullmatch(pattern, stem):
            return form.format(*size.groups(), initial=size[1][0].upper())
    return stem


def how_trained(protocol: Protocol, fraction: float = 1, setup: Setup | None = None) -> str:
    """What follows an encoder's name. It leaves out what the protocol does not change for it."""
    fitting = setup.fitting(protocol) if setup else protocol.fitting
    is_pretrained = (not setup or setup.freezable) and not fitting.on_pixels
    words = [
        fitting.tag or _TRAINED[str(protocol.trained)] * is_pretrained,
        "best rate" * (protocol.searches_rate and not fitting.on_pixels),
        f"{100 * fraction:g} % of labels" * (fraction < 1),
    ]
    return ", ".join(filter(None, words))
