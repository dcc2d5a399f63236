"""Checkpoints in the publishers' layouts, filled with seeded numbers."""

import argparse
import json
import math
import zlib

import numpy as np
import torch
from yacs.config import CfgNode

from tests.support.studies import REPOSITORY

ORACLES = REPOSITORY / "tests" / "models" / "encoders" / "oracles"

# Each oracle's encoder, and the keys beyond the encoder that its file holds.
LAYOUTS = {
    "croma_joint": ("croma", ["s1_GAP_FFN.0.weight"]),
    "croma_optical": ("croma", ["s2_GAP_FFN.0.weight"]),
    "croma_sar": ("croma", ["s1_GAP_FFN.0.weight"]),
    "dofa": ("dofa", ["mask_token", "projector.weight"]),
    "gfmswin": ("gfm_swin", ["teacher.patch_embed.proj.weight", "decoder.0.weight"]),
    "prithvi": ("prithvi", ["mask_token", "decoder_blocks.0.norm1.weight"]),
    "prithvi_eo_v2_300": ("prithvi_v2", ["decoder.mask_token"]),
    "remoteclip": ("remoteclip", ["positional_embedding", "transformer.resblocks.0.ln_1.weight"]),
    "satlasnet": ("satlasnet", ["intermediates.0.fpn.inner_blocks.0.0.weight", "heads.0.bias"]),
    "scalemae": ("scale_mae", ["mask_token_decoder", "decoder_embed.weight", "fpn.fpn1.0.weight"]),
    "spectralgpt": ("spectralgpt", ["mask_token", "decoder_pos_embed_spatial"]),
    "ssl4eo_data2vec": ("s12_data2vec", ["lm_head.weight"]),
    "ssl4eo_dino": ("s12_dino", ["head.mlp.0.weight"]),
    "ssl4eo_mae": ("s12_mae", ["mask_token", "decoder_norm.weight"]),
    "ssl4eo_mae_sar": ("s12_mae", ["mask_token", "decoder_norm.weight"]),
    "ssl4eo_moco": ("s12_moco", ["module.base_encoder.head.0.weight", "module.predictor.0.weight"]),
    "terramind_large": ("terramind", ["encoder_embeddings.untok_dem@224.mod_emb", "mask_token"]),
}


def oracle(name, kind):
    return json.loads((ORACLES / f"{name}.{kind}.json").read_text())


def uniform(name, shape):
    return np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)


def filled(key, shape):
    values = uniform(key, shape)
    if key.endswith("weight") and len(shape) >= 2:
        values *= math.sqrt(3 / math.prod(shape[1:]))
    elif key.endswith(("weight", "gamma_1", "gamma_2", "temperature")):
        values = 1 + 0.2 * values
    else:
        values *= 0.2
    return torch.from_numpy(values.astype(np.float32))


def stand_in_state(name):
    keys = oracle(name, "keys")
    state = {key: filled(key, shape) for key, shape in (keys["used"] | keys["unused"]).items()}
    # A loader must keep its own geometry, so these are wrong on purpose.
    blank = keys.get("derived", {}) | keys.get("zeros", {})
    state |= {key: torch.zeros(shape) for key, shape in blank.items()}
    return state | {key: torch.ones(3) for key in LAYOUTS[name][1]}


def nested(name, state):
    nesting = oracle(name, "keys")["nesting"]
    if isinstance(nesting, str):
        checkpoint = {}
        for key, tensor in state.items():
            outer, inner = key.split(".", 1)
            checkpoint.setdefault(outer, {})[inner] = tensor
        return checkpoint
    if not nesting:
        return state
    return {
        nesting[0]: state,
        "epoch": 99,
        "args": argparse.Namespace(lr=1e-4, bands=["B2"]),
        "config": CfgNode({"MODEL": CfgNode({"DEPTHS": [2, 2, 18, 2]})}),
        "optimizer": {"param_groups": [{"lr": np.float64(1e-6)}]},
    }


def write_stand_in(name, folder):
    path = folder / oracle(name, "keys")["file"]
    torch.save(nested(name, stand_in_state(name)), path)
    return path
