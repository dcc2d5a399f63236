import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib

import cryobench
from tests.support.studies import REPOSITORY, TinyStudy

SOURCE = REPOSITORY / "src" / "cryobench"
PROJECT_FILES = ["pyproject.toml", "README.md", "LICENSE", "src", "components", "pipelines"]


def test_every_package_is_listed():
    listed = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["tool"]["setuptools"]
    folders = {path.parent.relative_to(SOURCE.parent) for path in SOURCE.rglob("*.py")}
    expected = {".".join(folder.parts) for folder in folders}
    extra = {"cryobench.components", "cryobench.pipelines", "cryobench.templates"}
    assert set(listed["packages"]) == expected | extra


def test_no_module_hides_a_public_name():
    modules = {path.stem for path in SOURCE.iterdir()}
    assert modules.isdisjoint(cryobench.__all__)


def test_a_wheel_runs_the_demo_and_compiles_away_from_the_checkout(tmp_path):
    project, installed = tmp_path / "project", tmp_path / "installed"
    project.mkdir()
    for name in PROJECT_FILES:
        (shutil.copytree if (REPOSITORY / name).is_dir() else shutil.copy)(
            REPOSITORY / name, project / name
        )
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--no-index", "--target", installed, project], check=True)
    shutil.rmtree(project)

    # -S leaves out the editable install's hook; the libraries come through PYTHONPATH.
    path = os.pathsep.join([str(installed), sysconfig.get_path("purelib")])
    briefly = "--set", "train.epochs=1", "--set", "grid.protocols=frozen"
    for arguments in [
        ["demo", "--out", "runs", "--set", "grid.encoders=unet", *briefly],
        ["compile", "runs/demo/params.yaml", "-o", "pipeline.yaml", "--set", "grid.encoders=unet"],
    ]:
        command = [sys.executable, "-S", "-m", "cryobench", *arguments]
        subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}, check=True)
    assert {row["status"] for row in TinyStudy(tmp_path).table()} == {"done"}
    assert "exec-aggregate" in (tmp_path / "pipeline.yaml").read_text()
