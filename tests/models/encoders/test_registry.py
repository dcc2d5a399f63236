"""These run over the whole registry, so a new built-in encoder is tested by declaring it."""

import re

import numpy as np
import pytest
import torch

from cryobench.config import load_settings
from cryobench.core.bands import canonical
from cryobench.datasets.synthetic import write_raster
from cryobench.models.encoders.catalogue import BUILT_IN, GALILEO, S1, S2_L1C
from cryobench.models.encoders.contract import check_contract
from cryobench.models.encoders.facts import markdown_table
from cryobench.training import trainer
from tests.support.stand_ins import LAYOUTS, write_stand_in
from tests.support.studies import LAKES, REPOSITORY

FORMS = [form for encoder in BUILT_IN.values() if not encoder.fitting for form in encoder.forms()]
LARGE = {"croma (optical)", "croma (joint)", "scale_mae", "prithvi_v2", "terramind"}
LARGE |= {"spectralgpt", "galileo_base"}


def marked(form):
    is_large = form.title in LARGE or form.name in LARGE
    return pytest.param(form, id=form.title, marks=[pytest.mark.slow] if is_large else [])


@pytest.mark.large
@pytest.mark.parametrize("form", [marked(form) for form in FORMS])
def test_contract(form):
    torch.manual_seed(0)
    checks = list(check_contract(form, form.build(form.trial_config())))
    assert [check for check in checks if not check.passed] == []
    assert len(checks) == 4


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.title)
def test_declaration(form):
    assert form.summary
    assert form.citation
    assert bool(form.weights) == bool(form.convert) == bool(form.licence)
    assert list(form.bands or []) == [canonical(band) for band in form.bands or []]
    assert all(tap < form.depth for tap in form.taps)
    if form.statistics:
        assert len(form.statistics.mean) == len(form.statistics.std) == len(form.bands)


def test_the_docs_table_is_current():
    page = (REPOSITORY / "docs" / "reference" / "encoders.md").read_text()
    assert markdown_table() in page, (
        "paste in the output of `python -m cryobench.models.encoders.facts`"
    )


def test_params_yaml_lists_the_papers_fifteen_models():
    listed = load_settings(REPOSITORY / "params.yaml").grid.encoders
    assert len(listed) == 15
    ours = {"prithvi_v2", "convnext_lite", "logistic", "forest", "threshold"}
    assert set(listed) == BUILT_IN.keys() - ours - {encoder.name for encoder in GALILEO}


def test_list_shows_licences_and_sources(cli):
    blocks = {block.split()[0]: block for block in cli("list", "encoders").out.split("\n\n")}
    assert blocks.keys() >= BUILT_IN.keys()
    assert "CC-BY-NC-4.0 (non-commercial)" in blocks["scale_mae"]
    assert re.search("gfm.pth from .*, by hand", blocks["gfm_swin"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", [name for name in LAYOUTS if name not in ("croma_sar", "croma_optical")]
)
def test_from_ingest_to_report_frozen_and_fine_tuned(layout, study, cli, monkeypatch):
    name = LAYOUTS[layout][0]
    bands = S1 if layout.endswith("_sar") else S2_L1C + S1
    rng = np.random.default_rng(0)
    for split, number in [("train", 2), ("val", 1), ("test", 1)]:
        for index in range(number):
            image = rng.normal(size=(len(bands), 96, 96)).astype(np.float32)
            write_raster(study.folder / f"{split}/images/{index}.tif", image)
            write_raster(study.folder / f"{split}/masks/{index}.tif", (image[:1] > 0).astype("u1"))
    own = {"images": "{split}/images/*.tif", "masks": "{split}/masks/*.tif", "bands": bands}
    study.change(
        datasets={"lakes": LAKES | own},
        grid={"encoders": [name], "protocols": ["frozen", "finetune"]},
        # The only step is also past both decays, so its rate is 1e-4.
        train={"epochs": 1, "batch_size": 2, "lr": 1e-2},
    )
    checkpoint = write_stand_in(layout, study.folder)
    assert cli("weights", "fetch", name, "--from", checkpoint, "--params", study.params).status == 0
    checkpoint.unlink()

    moved, step = [], trainer.Trainer.step

    def watched(self, batch):
        first = next(self.model.encoder.parameters())
        before = first.detach().clone()
        step(self, batch)
        # Further than weight decay alone would take it.
        moved.append(bool((first - before).abs().max() > 5e-5))

    monkeypatch.setattr(trainer.Trainer, "step", watched)
    study.run()
    assert moved == [False, True]
    assert [row["status"] for row in study.table()] == ["done", "done"]
    assert all(result.evaluation.counts.sum() == 96 * 96 for result in study.results())
