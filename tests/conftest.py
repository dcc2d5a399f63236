import gc
import os
import shutil
import uuid
from contextlib import nullcontext
from pathlib import Path

import pytest

for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ.update(
    # No test may find a developer's own account.
    AWS_CONFIG_FILE=str(Path(__file__).parent / "support" / "empty.ini"),
    AWS_SHARED_CREDENTIALS_FILE=str(Path(__file__).parent / "support" / "empty.ini"),
    AWS_EC2_METADATA_DISABLED="true",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    DVC_NO_ANALYTICS="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    ORT_DISABLE_TELEMETRY="1",
    # Test workers share the cores, and a CPU result is repeatable only for one thread count.
    OMP_NUM_THREADS="1",
)

# The libraries are a million objects that never die, which the collector would keep visiting.
gc.disable()

from tests.support import savings

savings.apply()

from tests.support import buckets, needs, processes
from tests.support.sharing import made_once
from tests.support.studies import REPOSITORY, TinyStudy, run_cli

CACHES = "CRYOBENCH_CACHE", "DVC_SITE_CACHE_DIR"


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="only the tests that need nothing")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        needs.mark(item)
    if config.option.fast:
        config.hook.pytest_deselected(items=[item for item in items if not needs.is_fast(item)])
        items[:] = filter(needs.is_fast, items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    with needs.nothing_needed() if item.config.option.fast else nullcontext():
        return (yield)


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


@pytest.fixture(scope="session", autouse=True)
def _session_cache(tmp_path_factory):
    """For the fixtures that outlive a test."""
    for variable in CACHES:
        os.environ[variable] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _private_download_cache(tmp_path_factory, monkeypatch):
    # Not `mktemp`, which lists all the folders that it has made so far.
    folder = tmp_path_factory.getbasetemp() / "caches" / uuid.uuid4().hex
    for variable in CACHES:
        (folder / variable).mkdir(parents=True)
        monkeypatch.setenv(variable, str(folder / variable))
    yield
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def cli():
    return run_cli


@pytest.fixture
def forked_workers(monkeypatch):
    """A study's workers are still processes of their own, but need not load torch."""
    monkeypatch.setattr("cryobench.runtime.pool.subprocess", processes.FORKING)


@pytest.fixture
def study(tmp_path):
    """Synthetic lakes and a narrow U-Net; nothing has run yet."""
    return TinyStudy.create(tmp_path / "study")


@pytest.fixture(scope="session")
def _finished(tmp_path_factory):
    def make(folder):
        study = TinyStudy.create(folder / "study")
        study.use_every_protocol()
        study.run()

    return TinyStudy(made_once(tmp_path_factory, "finished", make) / "study")


@pytest.fixture
def finished(_finished, tmp_path):
    """A private copy of a study whose two encoders have been through all four protocols."""
    return TinyStudy(Path(shutil.copytree(_finished.folder, tmp_path / "finished")))


@pytest.fixture(scope="session")
def _s3_server(tmp_path_factory):
    with buckets.s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def bucket(_s3_server, monkeypatch):
    """An empty bucket on a loopback MinIO, or on moto where there is none."""
    for name, value in buckets.CREDENTIALS.items():
        monkeypatch.setenv(name, value)
    return _s3_server.new_bucket()


@pytest.fixture(scope="session")
def real_data():
    def find(name):
        root = Path(os.environ.get("CRYOBENCH_TEST_DATA", REPOSITORY.parent / "shared" / "data"))
        if not (root / name).is_dir():
            pytest.skip(f"{name} is absent: set CRYOBENCH_TEST_DATA to the folder that holds it")
        return root / name

    return find
