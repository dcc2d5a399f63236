"""Choose the device. One that was asked for and is absent is an error, never a fallback."""

import os
from importlib.metadata import version

import torch

from cryobench import __version__
from cryobench.config.cluster import NEEDS_GPU
from cryobench.errors import SettingsError
from cryobench.parallel import cores
from cryobench.training.records import Machine


def choose_device(setting: str) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    present = [f"cuda:{index}" for index in range(gpus)]
    present += ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    if setting == "auto" and os.environ.get(NEEDS_GPU) and not gpus:
        raise SettingsError(
            "this pod asked for a GPU and torch finds none. Check the node's driver and that the "
            "image has CUDA's torch, or set cluster.gpu_count to 0"
        )
    name = {"auto": present[0], "cuda": "cuda:0"}.get(setting, setting)
    if name not in present:
        raise SettingsError(
            f"device is {setting}, but torch finds only {', '.join(present)} on this machine. "
            "Set device to one of those, or to auto"
        )
    # In a pod, torch would start a thread for every core of the node.
    torch.set_num_threads(min(torch.get_num_threads(), cores()))
    # The protocol is fp32, and cuDNN would otherwise round convolutions to TF32.
    torch.backends.cudnn.allow_tf32 = False
    return torch.device(name)


def describe_machine(device: torch.device) -> Machine:
    return Machine(
        device=torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        threads=torch.get_num_threads(),
        versions={"cryobench": __version__} | {n: version(n) for n in ("torch", "timm", "numpy")},
    )
