import os
import shutil
import subprocess
import sys

import pytest

from tests.support.manual import commands
from tests.support.studies import COMMAND, REPOSITORY, write_timm_checkpoint

EXAMPLE = REPOSITORY / "examples" / "plugin_encoder"


def test_the_example_is_short():
    files = [EXAMPLE / "false_colour.py", EXAMPLE / "pyproject.toml"]
    assert sum(len(path.read_text().splitlines()) for path in files) < 50


def test_the_example_installs_passes_its_checks_and_runs(study, tmp_path):
    site = tmp_path / "site"
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-build-isolation"]
    subprocess.run(
        [*pip, "--target", site, shutil.copytree(EXAMPLE, tmp_path / "copy")], check=True
    )

    def cryobench(*arguments):
        environment = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.check_output(
            [*COMMAND, *arguments], cwd=study.folder, env=environment, text=True
        )

    weights = write_timm_checkpoint(tmp_path / "model.safetensors", "resnet18")
    _, fetch, check, demo = (words[1:] for words in commands("docs/add-an-encoder.md"))
    cryobench(*fetch, "--from", weights)
    assert cryobench(*check).count("  ok  ") == 5
    # In the store that has the weights, and briefly.
    brief = ["--out", "runs", "--set", "train.epochs=1", "--set", "grid.protocols=frozen"]
    cryobench(*demo, *brief)
    row = study.table()[1]
    assert (row["status"], row["bands"]) == ("done", "B8, B4, B3")

    # An edit must not be served the old code's score.
    source = site / "false_colour.py"
    source.write_text(source.read_text().replace("self.net(images)", "self.net(-images)"))
    assert "(1 done, 0 failed, 1 left)" in cryobench(
        "plan", "runs/demo/params.yaml", *demo[1:], *brief[2:]
    )


@pytest.fixture
def install(tmp_path, monkeypatch, request):
    def install(name, source):
        module = f"plugin_{abs(hash(request.node.name))}"
        (tmp_path / f"{module}.py").write_text(source)
        info = tmp_path / f"{module}-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {module}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[cryobench.encoders]\n{name} = {module}:IT\n")
        monkeypatch.syspath_prepend(tmp_path)

    return install


@pytest.mark.parametrize(
    ("name", "source", "expected"),
    [
        ("mine", "import absent_library", "No module named 'absent_library'"),
        ("mine", "IT = 3", "must be a cryobench.Encoder whose name is 'mine'"),
        ("vit", "IT = 3", "takes the name of the built-in encoder vit"),
    ],
)
def test_a_faulty_plugin_is_explained_and_troubles_no_other_study(
    install, study, cli, name, source, expected
):
    install(name, source)
    assert expected in study.command("plan", "--set", f"grid.encoders={name}", status=2).err
    assert expected in cli("list", "encoders").out
    assert study.plan()["cells"]["total"] == 1
