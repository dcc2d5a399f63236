"""What people call a model."""

from collections import defaultdict

import pytest

from cryobench.config.protocols import PROTOCOLS
from cryobench.experiment.grid import candidates, cells
from cryobench.experiment.names import encoder_names
from cryobench.experiment.study import Study
from cryobench.models.encoders.catalogue import BUILT_IN


@pytest.mark.parametrize(
    ("label", "name"),
    [
        ("timm:resnet18.a1_in1k", "ResNet-18"),
        ("timm:resnet18.a1_in1k (random weights)", "ResNet-18 (random weights)"),
        ("timm:resnet18d.ra2_in1k", "resnet18d"),
        ("timm:vit_base_patch16_224.augreg_in21k", "ViT-B/16"),
        ("timm:vit_small_patch14_dinov2.lvd142m", "DINOv2 small"),
        ("hf:facebook/dinov2-small@ed25f3a", "DINOv2 small"),
        ("hf:facebook/convnext-tiny-224", "ConvNeXt-T"),
        ("python:nets/mine.py:build", "python:nets/mine.py:build"),
        ("galileo_nano", "Galileo nano"),
        ("forest", "Random Forest"),
        ("a_plug_in", "a_plug_in"),
    ],
)
def test_an_encoder_is_spelt_as_in_papers(label, name):
    assert encoder_names({label: label.partition(" ")[0]}) == {label: name}


def test_two_encoders_never_share_a_name():
    twins = "timm:resnet18.a1_in1k", "timm:resnet18.tv_in1k", "hf:microsoft/resnet-18", "hf:me/unet"
    names = encoder_names({n: n for n in (*BUILT_IN, *twins)} | {"U-Net": "unet", "wide": "dofa"})
    assert len({*names.values()}) == len(names)
    assert [names[label] for label in (*twins, "unet", "wide")] == [*twins, "unet", "wide"]
    assert names["dofa"] == "DOFA base"


def test_cells_share_a_name_exactly_when_they_share_their_trainings(study):
    encoders = ["unet", "dofa", "forest", "logistic"]
    study.change(grid={"encoders": encoders, "protocols": list(PROTOCOLS)})
    study.change(few_shot={"fractions": [0.1, 1]}, probe={"fractions": [0.1, 1]})
    opened, trainings = Study.from_file(study.params), defaultdict(set)
    for cell in cells(opened):
        trainings[cell.model].add(tuple(candidates(opened, cell)))
    assert [len(own) for own in trainings.values()] == [1] * len(trainings)
    assert len(set.union(*trainings.values())) == len(trainings)
    few = "10 % of labels"
    ways = "frozen", f"frozen, {few}", "fine-tuned", "fine-tuned, best rate", "with LoRA"
    assert {*trainings} == {
        *("U-Net", f"U-Net, {few}", "U-Net, best rate", "Random Forest", f"Random Forest, {few}"),
        *("Logistic Regression", f"Logistic Regression, {few}"),
        *(f"DOFA base, {way}" for way in (*ways, "probe", f"probe, {few}")),
    }
