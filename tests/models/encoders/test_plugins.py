import re
import shutil
import subprocess
import sys
from functools import partial

import pytest
import torch

import cryobench
from tests.support.manual import commands
from tests.support.processes import Running, find_packages_in
from tests.support.studies import REPOSITORY, write_timm_checkpoint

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
        running = Running(*arguments, prepare=partial(find_packages_in, site), folder=study.folder)
        assert running.wait() == 0, running.said
        return running.said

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


FAULTY = """
from torch import nn
from cryobench import Encoder, Weights

def convert(checkpoint, config):
    return checkpoint["{key}"]

IT = Encoder("mine", lambda config: {module}, convert=convert, weights=Weights("w.pt", page="x"))
"""


@pytest.mark.parametrize(
    ("key", "module", "expected"),
    [
        (
            "modle",
            "nn.Conv2d(3, 1, 1)",
            r"`convert` function of mine raised KeyError: 'modle'.*line 6",
        ),
        ("model", "nn.Conv2d(3)", r"`build` function of mine raised TypeError.*line 8"),
    ],
)
def test_an_exception_in_a_plugins_code_is_not_blamed_on_the_file(
    install, study, cli, key, module, expected
):
    install("mine", FAULTY.format(key=key, module=module))
    torch.save({"model": torch.nn.Conv2d(3, 1, 1).state_dict()}, file := study.folder / "w.pt")
    said = cli("weights", "fetch", "mine", "--from", file, "--params", study.params).err
    assert re.search(expected, said)
    assert "checkpoint" not in said


def test_an_export_names_the_package_that_it_needs(install, study, monkeypatch):
    install(
        "mine",
        "from cryobench import Encoder\nfrom tests.support.toys import OneMap\n"
        "IT = Encoder('mine', lambda _: OneMap(), fixed_size=False)",
    )
    study.change(grid={"encoders": ["mine"]}, model={"head": "linear"})
    study.run()
    model = cryobench.export(study.params, "lakes", study.folder / "model")
    monkeypatch.setattr(sys, "path", sys.path[1:])
    with pytest.raises(cryobench.CryobenchError, match=r"install plugin_\d+ 1: unknown encoder"):
        cryobench.load_model(model)
