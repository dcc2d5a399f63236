"""What the fixture of f3a116d is made from, and is too large to keep. All of it is synthetic."""

import zlib
from itertools import product

import numpy as np
import torch
from safetensors.torch import save_file
from torchvision.models import resnet18

from cryobench.datasets.synthetic import write_lakes

EXAMPLE = ["grid.encoders=false_colour", "grid.protocols=frozen"]
UNFINISHED = ["grid.encoders=patches", "grid.protocols=finetune", "grid.seeds=1"]
# Studies of the built-in encoders, of which only the keys are kept.
KEYED = [
    [
        "grid.encoders=[unet, vit, croma, dofa, gfm_swin, prithvi, remoteclip, satlasnet, "
        "scale_mae, spectralgpt, s12_moco, s12_dino, s12_mae, s12_data2vec, terramind, prithvi_v2, "
        "'timm:resnet18.a1_in1k', other]",
        "encoders.other={base: prithvi, weights: random, normalisation: pretraining, taps: [1, 2]}",
        "grid.protocols=[few_shot, finetune]",
        f"recipe={recipe}",
        f"train.precision={precision}",
    ]
    for recipe, precision in product(("paper", "fair"), ("fp32", "bf16"))
    if (recipe, precision) != ("paper", "bf16")
]


def write_scenes(folder):
    write_lakes(folder / "data", {"train": 6, "val": 2, "test": 2}, side=32)


def write_weights(encoder, folder):
    """From a random stream that NumPy has frozen, so that the file's hash never moves."""
    from toy_encoders import Stack

    module = resnet18() if encoder == "false_colour" else Stack(3, 4, (4, 1, 1, 1))
    state = module.state_dict()
    for name, tensor in state.items():
        if tensor.ndim > 1:
            values = np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, tensor.shape)
            state[name] = torch.from_numpy(values * (6 / tensor[0].numel()) ** 0.5).float()
        elif name.endswith("bias"):
            state[name] = torch.zeros_like(tensor)
    save_file(state, folder / f"{encoder}.safetensors")
    return folder / f"{encoder}.safetensors"
