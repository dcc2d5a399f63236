import json
import shutil

import pytest
import rasterio

from tests.support.sharing import made_once
from tests.support.studies import TinyStudy, rewrite_record, run_cli


@pytest.fixture(scope="session")
def _learned(tmp_path_factory):
    def make(folder):
        study = TinyStudy.create(folder / "study")
        study.add_backbone()
        study.change(grid={"protocols": ["frozen", "finetune"]}, train={"epochs": 25})
        study.run()

    return TinyStudy(made_once(tmp_path_factory, "learned", make) / "study")


@pytest.fixture
def learned(_learned, tmp_path):
    """A private copy of a study whose U-Net has learned enough to draw both classes."""
    return TinyStudy(shutil.copytree(_learned.folder, tmp_path / "learned"))


@pytest.fixture(scope="session")
def model_folder(_learned, tmp_path_factory):
    def make(folder):
        _learned.command("export", "--dataset", "lakes", "--encoder", "unet", "-o", folder)

    return made_once(tmp_path_factory, "learned-model", make)


@pytest.fixture
def model(model_folder, tmp_path):
    return shutil.copytree(model_folder, tmp_path / "model")


@pytest.fixture
def any_pixel_size(model):
    """The model then enlarges no scene to its own 10 m, which multiplies a map's cost."""
    record = json.loads((model / "model.json").read_text())
    rewrite_record(model / "model.json", record | {"pixel_metres": None})


@pytest.fixture
def scene(_learned):
    """A test scene's values and band names."""
    with rasterio.open(min(_learned.data.glob("test/images/*"))) as file:
        return file.read(), file.descriptions


@pytest.fixture
def predict(model, tmp_path):
    def predict(*arguments, status=0):
        outcome = run_cli("predict", model, *arguments, "-o", tmp_path / "maps")
        assert outcome.status == status, outcome.err
        return outcome

    return predict
