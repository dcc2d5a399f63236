"""The default encoder of `best` against timm's own ConvNeXt, with the real weights."""

import pytest
import timm
import torch

from cryobench.models.encoders.catalogue import CONVNEXT
from cryobench.models.layers import folded
from cryobench.models.weights import fetch_weights
from cryobench.storage.folder import FolderStore
from cryobench.storage.tensors import read_tensors


@torch.no_grad()
@pytest.mark.network
def test_it_gives_the_first_three_of_timms_maps(tmp_path):
    store, ours = FolderStore(tmp_path), CONVNEXT.build(CONVNEXT.trial_config()).eval()
    [stored] = fetch_weights(store, [CONVNEXT]).values()
    ours.load_state_dict(read_tensors(store, stored.file))
    name = CONVNEXT.weights.hub.removeprefix("timm/")
    theirs = timm.create_model(name, pretrained=True, features_only=True).eval()
    image = torch.randn(1, 3, 96, 64, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(ours(image), theirs(image)[:3])
    with folded(ours):
        torch.testing.assert_close(ours(image), theirs(image)[:3], atol=1e-3, rtol=1e-4)
    assert theirs.pretrained_cfg["license"] == CONVNEXT.licence.lower()
