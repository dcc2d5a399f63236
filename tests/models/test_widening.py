"""`bands: all`: an encoder of red, green and blue on all of a dataset's bands."""

import numpy as np
import pytest
import rasterio
import torch
from torch import nn

import cryobench
from cryobench.models.layers import widen
from tests.support.studies import BACKBONE


def test_colours_keep_their_kernels_and_other_bands_get_the_mean():
    layer = nn.Conv2d(3, 1, 1, bias=False)
    layer.weight.data = torch.tensor([1.0, 2, 6]).view(1, 3, 1, 1)
    widen(nn.Sequential(layer), ["blue", "nir", "B04", "SLOPE"])
    assert layer.weight.flatten().tolist() == [4.5, 2.25, 0.75, 2.25]


@pytest.mark.parametrize("protocol", ["frozen", "finetune"])
def test_every_band_is_seen_and_that_is_recorded(study, protocol):
    study.add_backbone()
    wide = {"wide": {"base": BACKBONE, "bands": "all"}}
    study.change(grid={"encoders": [BACKBONE, "wide"], "protocols": [protocol]}, encoders=wide)
    study.change(train={"epochs": 2})
    study.run()
    seen = ["B4, B3, B2", "B2, B3, B4, B8, B11, B12; first layer widened"]
    assert [row["bands"] for row in study.table()] == seen
    with rasterio.open(next(study.data.glob("test/images/*"))) as file:
        image = file.read()
    altered = np.concatenate([image[:5], image[5:] // 2])
    for name, notices in ((BACKBONE, False), ("wide", True)):
        folder = cryobench.export(
            study.params, "lakes", study.folder / "model", encoder=name, force=True
        )
        model = cryobench.load_model(folder)
        chances = [model.predict(x, model.bands, probabilities=True) for x in (image, altered)]
        assert (not np.array_equal(*chances)) == notices
        assert ("widened" in (folder / "README.md").read_text()) == notices


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        ({"base": "prithvi"}, "is for encoders of red, green and blue"),
        ({"base": BACKBONE, "normalisation": "pretraining"}, "goes with neither"),
    ],
)
def test_it_is_refused_where_it_has_no_meaning(study, block, expected):
    study.change(grid={"encoders": ["wide"]}, encoders={"wide": block | {"bands": "all"}})
    assert expected in study.command("plan", status=2).err
