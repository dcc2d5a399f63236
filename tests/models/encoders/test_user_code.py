"""`python:FILE:FUNCTION`: a model brought in one line."""

import hashlib
import shutil

import numpy as np
import pytest
import torch
from ruamel.yaml import YAML

import cryobench
from cryobench import stages
from cryobench.experiment.study import Study
from tests.support.manual import blocks
from tests.support.toys import OWN, TRANSFORMER, add_transformer


@pytest.fixture
def own(study):
    (study.folder / "net.py").write_text(TRANSFORMER)
    study.change(grid={"encoders": [OWN]}, model={"head": "linear"})
    return study


def left(study, *arguments):
    return study.plan(*arguments)["cells"]["left"]


def test_a_function_that_gives_one_map_is_trained_and_checked(own, cli):
    assert "trains in full under every protocol" in own.run().err
    [row] = own.table()
    assert "trains in full under every protocol" in row["warnings"]
    assert (row["encoder"], row["status"], row["bands"]) == (
        OWN,
        "done",
        "B2, B3, B4, B8, B11, B12",
    )
    # The patches, the attention, the MLP, two norms and the classifier.
    assert int(row["parameters"]) == (96 * 8 + 8) + 4 * 72 + (144 + 136) + 2 * 16 + 18
    assert cli("check-encoder", OWN, "--params", own.params).out.count("  ok  ") == 4


def test_its_source_and_that_of_its_neighbours_enter_the_key(own):
    source, helper = own.folder / "net.py", own.folder / "parts" / "sizes.py"
    helper.parent.mkdir()
    helper.write_text("WIDTH = 8\n")
    text = "from parts.sizes import WIDTH\n" + TRANSFORMER.replace('"width", 8', '"width", WIDTH')
    source.write_text(text)
    own.run()
    narrow = int(own.table()[0]["parameters"])
    source.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert left(own) == 0
    assert left(own, "--set", f'encoders."{OWN}".options.width=4') == 1
    helper.write_text("WIDTH = 4\n")
    assert own.work_done_by() == (1, 1)
    assert int(own.table()[0]["parameters"]) < narrow


def test_a_module_is_found_in_the_study_or_where_it_is_installed(own, tmp_path, monkeypatch):
    package = tmp_path / "site" / "their_nets"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("")
    (package / "layers.py").write_text(TRANSFORMER)
    (package / "small.py").write_text("from .layers import build\n")
    monkeypatch.syspath_prepend(package.parent)
    own.change(grid={"encoders": ["python:net:build", "python:their_nets.small:build"]})
    own.run()
    first, second = own.table()
    assert first["miou"] == second["miou"]
    assert left(own, "--set", "grid.encoders=python:./net.py:build") == 0
    (package / "layers.py").write_text(TRANSFORMER + "# Edited.\n")
    assert left(own) == 1


def test_an_export_runs_its_code_only_when_told_to(own, cli, tmp_path):
    marker = tmp_path / "ran"
    (own.folder / "net.py").write_text(f"open({str(marker)!r}, 'w').close()\n{TRANSFORMER}")
    own.run()
    tested = own.results()[0].evaluation.counts.sum(axis=0)
    model = cryobench.export(own.params, "lakes", tmp_path / "model")
    scenes = sorted(own.data.glob("test/images/*"))
    (own.folder / "net.py").unlink()
    marker.unlink()

    refused = cli("predict", model, *scenes, "-o", tmp_path / "maps")
    assert (refused.status, "--trust-code" in refused.err, marker.exists()) == (2, True, False)
    assert " --trust-code --areas -o maps-lakes\n" in (model / "README.md").read_text()
    assert cli("predict", model, *scenes, "-o", tmp_path / "maps", "--trust-code").status == 0
    trusted = cryobench.load_model(model, trust_code=True)
    found = sum(np.bincount(trusted.predict(scene).ravel(), minlength=2) for scene in scenes)
    assert found.tolist() == tested.tolist()


def test_code_that_she_edited_in_an_export_is_kept(own, tmp_path):
    own.run()
    model = cryobench.export(own.params, "lakes", tmp_path / "model", force=True)
    (model / "code/net.py").write_text("mine")
    with pytest.raises(cryobench.CryobenchError, match=r"net\.py was edited"):
        cryobench.export(own.params, "lakes", model)
    cryobench.export(own.params, "lakes", model, force=True)
    assert (model / "kept/code/net.py").read_text() == "mine"


def test_a_checkpoint_makes_it_pretrained_and_enters_the_key(study, cli):
    state = add_transformer(study)
    study.run()
    assert study.results()[0].chosen.spec.model.trained == "head"
    torch.save({name: 2 * values for name, values in state.items()}, study.folder / "net.pt")
    assert study.work_done_by() == (1, 1)
    assert cli("check-encoder", "mine", "--params", study.params).out.count("  ok  ") == 5


def test_a_pod_takes_the_weights_that_were_compiled_and_no_others(study, cli):
    state = add_transformer(study)
    file = (study.folder / "net.pt").rename(study.folder / "pretrained.pt")
    study.change(encoders={"mine": {"base": OWN, "weights": file.name}})
    compiled = study.compiled()[0]["root"]["inputDefinitions"]["parameters"]["settings"]
    pod = ["--settings-json", compiled["defaultValue"]]
    assert cli("weights", "fetch", "mine", "--params", study.params).status == 0
    first = hashlib.sha256(file.read_bytes()).hexdigest()
    torch.save({name: 2 * values for name, values in state.items()}, file)
    study.run()
    file.unlink()
    for stage in ("train", "evaluate", "aggregate"):
        study.command(stage, *pod)
    assert study.table()[0]["weights_sha256"] == first
    assert "no checkpoint or exported model at" in study.command("aggregate", status=2).err


def test_random_weights_make_a_frozen_control(own):
    own.change(encoders={OWN: {"weights": "random"}})
    own.run()
    [result] = own.results()
    assert (result.cell.encoder, result.chosen.spec.model.trained) == (
        f"{OWN} (random weights)",
        "head",
    )


def test_an_edit_during_a_run_is_not_filed_under_the_old_code(own):
    own.run()
    shutil.rmtree(own.store / "evaluations")
    begun = Study.from_file(own.params)
    (own.folder / "net.py").write_text(
        TRANSFORMER.replace("self.patches(images)", "self.patches(-images)")
    )
    assert not stages.evaluate(begun)
    assert not own.stored("evaluation")


@pytest.mark.parametrize(
    ("name", "source", "status", "expected"),
    [
        ("python:absent.py:build", "", 2, "absent.py, which does not exist"),
        ("python:net.py", "", 2, "python:FILE.py:FUNCTION"),
        (OWN, "def build(:", 2, "net.py cannot be imported"),
        (OWN, "def built(config): ...", 1, "Did you mean 'built'?"),
        (OWN, "def build(config): ...", 1, "must return a torch module, not NoneType"),
        (OWN, "import absent_library", 1, "`build` function of python:net.py:build raised Module"),
        (OWN, "def build(config):\n    {}['size']", 1, "net.py, line 2"),
        (OWN, TRANSFORMER.replace("patches.shape", "patches.nope"), 1, "net.py, line 13"),
    ],
)
def test_a_fault_is_put_down_to_its_cause(own, name, source, status, expected):
    (own.folder / "net.py").write_text(source)
    own.change(grid={"encoders": [name]})
    outcome = own.run(status=status)
    assert expected in outcome.err


def test_a_file_that_pods_will_not_have_is_refused_by_compile(own):
    own.change(store="s3://bucket/runs")
    refused = own.command("compile", "-o", own.folder / "pipeline.yaml", status=2)
    assert "pods will not have the file of python:net.py:build" in refused.err
    own.change(cluster={"volume": {"claim": "study"}})
    assert OWN in str(own.compiled()[0]["root"]["inputDefinitions"])


def test_the_manuals_function_runs(study):
    page = "docs/add-an-encoder.md"
    (study.folder / "my_net.py").write_text(blocks(page, "python")[0])
    study.change(grid={"encoders": YAML().load(blocks(page, "yaml")[0])["grid"]["encoders"][-1]})
    study.run()
    assert [(row["status"], row["head"]) for row in study.table()] == [("done", "upernet")]
