"""A stored file that has changed gives the right answer, or a message that names it."""

import errno
import fcntl
import json
import random
import re
import shutil
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import cryobench
from cryobench.core.errors import DamagedError
from cryobench.datasets.synthetic import write_lakes
from cryobench.experiment.evaluations import EvaluationRecord, reading_masks
from cryobench.storage.folder import FolderStore
from cryobench.storage.guard import recover, replacing
from tests.support.processes import Running, die_at_move, die_at_step, limit_file_size
from tests.support.studies import TinyStudy, flip_one_label, run_cli
from tests.support.teams import table_in

RELEASED = Path(__file__).parents[1] / "released" / "format-1"


def flip_a_bit(path, seed):
    content, rng = bytearray(path.read_bytes()), random.Random(seed)
    # In JSON, most flips only break the syntax. Those in a digit are the ones to fear.
    digits = [found.start() for found in re.finditer(rb"[2-7]", content)]
    if path.suffix == ".json" and seed % 2 == 0:
        content[rng.choice(digits)] ^= 1
    else:
        content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
    path.write_bytes(content)


def weights_of(study):
    """Their files are named by their hash."""
    return {path.name for path in study.store.glob("trainings/*/*.safetensors")}


@pytest.fixture(scope="module")
def intact(tmp_path_factory):
    study = TinyStudy.create(tmp_path_factory.mktemp("sound") / "study")
    study.add_backbone()
    study.change(grid={"encoders": json.loads(study.params.read_text())["grid"]["encoders"][1:]})
    study.run()
    masks = study.data / "test/masks"
    study.command("score", "--dataset", "lakes", "--name", "truth", "--predictions", masks)
    study.command("export", "--dataset", "lakes", "-o", study.folder / "model", "--force")
    return study


@pytest.fixture
def sound(intact, tmp_path):
    return TinyStudy(shutil.copytree(intact.folder, tmp_path / "study"))


# Each kind of file, and the work to remove so that it is needed again.
KINDS = {
    "manifests/*.json": "",
    "cache/*.json": "",
    "patches/*/pack.json": "trainings",
    "patches/*/images.npy": "trainings",
    "patches/*/labels.npy": "trainings",
    "weights/*/weights.json": "",
    "weights/*/*.safetensors": "trainings",
    "trainings/*/training.json": "",
    "trainings/*/*.safetensors": "evaluations",
    "evaluations/*/evaluation.json": "",
    "evaluations/*/masks*.zip": "evaluations/*/measures",
    "evaluations/*/measures-*.json": "",
    "external/*.json": "",
    "profiles/*.json": "",
    "studies/*.json": "",
}


def test_the_kinds_are_all_that_a_store_holds(intact):
    files = {p for p in intact.store.rglob("*") if p.is_file() and "report" not in p.parts}
    assert files == {path for pattern in KINDS for path in intact.store.glob(pattern)}


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(s, marks=pytest.mark.slow) for s in range(1, 6))]
)
@pytest.mark.parametrize("pattern", KINDS)
def test_one_flipped_bit_never_gives_another_number(sound, intact, pattern, seed):
    own = sound.store / sound.results()[0].folder
    if KINDS[pattern] == "evaluations/*/measures":
        next(own.glob("measures*")).unlink()
    elif KINDS[pattern]:
        shutil.rmtree(own)
        if KINDS[pattern] == "trainings":
            shutil.rmtree(sound.store / "trainings")
    files = sorted(sound.store.glob(pattern))
    for path in files:
        flip_a_bit(path, seed)
    outcome = run_cli("aggregate" if "manifests" in pattern else "run", sound.params)
    if outcome.status:
        assert not pattern.startswith(("patches", "cache")), outcome.err
        assert any(str(path) in outcome.err + outcome.out for path in files), outcome.err
    else:
        for table in ("results.csv", "classes.csv", "measures.csv"):
            assert sound.table(table) == intact.table(table)
        assert weights_of(sound) == weights_of(intact)


def test_no_flip_in_a_record_or_a_mask_is_missed(sound):
    result, store = sound.results()[0], FolderStore(sound.store)
    record, masks = f"{result.folder}/evaluation.json", result.evaluation.masks_file
    tiles = [tile.name for tile in result.data.manifest.split("test")]

    def read_masks():
        with reading_masks(store, masks) as read:
            return [read(tile).tobytes() for tile in tiles]

    def read_record():
        return store.read(record, EvaluationRecord).model_dump_json()

    for name, read in ((record, read_record), (masks, read_masks)):
        path, right = sound.store / name, read()
        content = path.read_bytes()
        for bit in range(8 * len(content)):
            flipped = bytearray(content)
            flipped[bit // 8] ^= 1 << bit % 8
            path.write_bytes(flipped)
            try:
                found = read()
            except cryobench.CryobenchError as error:
                found = right if str(path) in str(error) else error
            assert found == right, bit


@pytest.mark.parametrize("seed", range(3))
def test_a_flipped_bit_in_a_checkpoint_costs_only_time(fresh, unbroken, seed):
    fresh.change(speed={"checkpoint_minutes": 1e-9})
    Running("run", fresh.params, prepare=partial(die_at_step, 5)).wait()
    [path], [trace] = fresh.store.glob("trainings/*/checkpoint*"), fresh.store.glob("activity/*")
    flip_a_bit(path, seed)
    flip_a_bit(trace, seed)
    assert f"{path} is damaged" in fresh.run("--set", "speed.checkpoint_minutes=3").err
    assert fresh.table() == unbroken.table


def test_a_damaged_copy_from_a_bucket_is_fetched_again(
    fresh, unbroken, bucket, tmp_path, monkeypatch
):
    monkeypatch.setenv("CRYOBENCH_CACHE", str(tmp_path / "cache"))
    fresh.change(**bucket.store_settings())
    fresh.run("--set", "grid.protocols=frozen")
    for path in tmp_path.glob("cache/s3/*/patches/*/*.npy"):
        flip_a_bit(path, 0)
    assert "damaged" not in fresh.run().err
    assert table_in(bucket) == unbroken.table


@pytest.mark.parametrize("file", ["images.npy", "labels.npy", "pack.json"])
def test_patches_without_checksums_are_held_against_the_manifest(fresh, unbroken, file):
    fresh.command("ingest")
    fresh.command("patch")
    for path in fresh.store.glob("patches/*/pack.json"):
        record = {k: v for k, v in json.loads(path.read_text()).items() if "checksum" not in k}
        record["moments"]["mean"][0] += file == "pack.json"
        path.write_text(json.dumps(record))
        if file != "pack.json":
            flip_a_bit(path.with_name(file), 1)
    assert fresh.run().err.count(f"{file} is damaged, and is made again") == 3
    assert fresh.table() == unbroken.table


def test_export_and_aggregate_make_damaged_patches_again(sound):
    export = ["export", "--dataset", "lakes", "-o", sound.folder / "again", "--force"]
    for command in (["aggregate"], export):
        for path in sound.store.glob("patches/*/images.npy"):
            flip_a_bit(path, 1)
        assert "is made again" in sound.command(*command).err
    for path in sound.store.glob("patches/*/images.npy"):
        path.write_bytes(path.read_bytes()[:-9])
    assert "is made again" in sound.command(*command).err
    records = (
        json.loads((sound.folder / name / "model.json").read_text()) for name in ("model", "again")
    )
    assert next(records) == next(records)


@pytest.mark.parametrize("file", ["model.json", "model.safetensors"])
def test_a_flipped_bit_in_a_model_never_gives_another_map(sound, file):
    model, scene = sound.folder / "model", min(sound.data.glob("test/images/*"))
    right = cryobench.load_model(model, "cpu").predict(scene, probabilities=True)
    content = (model / file).read_bytes()
    for seed in range(40):
        (model / file).write_bytes(content)
        flip_a_bit(model / file, seed)
        try:
            found = cryobench.load_model(model, "cpu").predict(scene, probabilities=True)
        except cryobench.CryobenchError as error:
            found = right if str(model / file) in str(error) else None
        np.testing.assert_array_equal(found, right)
    sound.command("export", "--dataset", "lakes", "-o", model, "--force")
    assert (model / file).read_bytes() == content


def test_a_model_that_an_editor_or_git_has_laid_out_anew_still_opens(sound):
    path = sound.folder / "model/model.json"
    text = json.dumps(json.loads(path.read_text()), indent="\t").replace("\n", "\r\n")
    path.write_text(text, "utf-8-sig", newline="")
    assert cryobench.load_model(path.parent, "cpu").classes == ("land", "lake")


@pytest.mark.parametrize(
    ("pattern", "place", "sign"),
    [
        ("store/evaluations/*/evaluation.json", ("scenes", 0, "counts", 0, 1), "do not add up"),
        (
            "store/trainings/*/training.json",
            ("history", "validations", 1, "counts", 0, 0),
            "validation",
        ),
        ("store/trainings/*/training.json", ("normalisation", "mean", 0), "band statistics"),
        ("store/evaluations/*/measures-*.json", ("areas", 0, 0), "areas differ"),
        ("model/model.json", ("spec", "window", 0), "not those of its training"),
        ("model/model.json", ("scores", "test_miou"), "not the mean"),
    ],
)
def test_records_without_a_checksum_get_the_checks_that_they_allow(tmp_path, pattern, place, sign):
    folder = shutil.copytree(RELEASED, tmp_path / "study")
    for path in folder.glob(pattern):
        inner = record = json.loads(path.read_text())
        for key in place[:-1]:
            inner = inner[key]
        inner[place[-1]] += 1
        path.write_text(json.dumps(record))

    def use():
        cryobench.load_model(folder / "model", "cpu")
        write_lakes(folder / "data", {"train": 4, "val": 1, "test": 2}, side=32)
        cryobench.run(folder / "params.yaml")
        cryobench.export(folder / "params.yaml", "lakes", tmp_path / "model")

    with pytest.raises(DamagedError, match=rf"{folder}.*json is damaged.*{sign}"):
        use()


@pytest.fixture(scope="module")
def exported(_finished, tmp_path_factory):
    study = TinyStudy(shutil.copytree(_finished.folder, tmp_path_factory.mktemp("exported") / "a"))
    choice = "--dataset", "lakes", "--encoder", "unet", "--protocol", "few_shot"
    study.command("export", *choice, "-o", study.folder / "model", "--force")
    return study


@pytest.mark.parametrize(
    "fault", [partial(limit_file_size, 30_000), *(partial(die_at_move, n) for n in (1, 2, 5))]
)
def test_the_old_model_survives_an_export_that_fails(exported, tmp_path, fault):
    study = TinyStudy(shutil.copytree(exported.folder, tmp_path / "study"))
    model = study.folder / "model"
    export = "--dataset", "lakes", "-o", model, "--force"
    before = {path: path.read_bytes() for path in model.rglob("*") if path.is_file()}
    run = Running("export", study.params, *export, "--protocol", "frozen", prepare=fault)
    assert run.wait() in (2, -signal.SIGKILL)
    assert cryobench.load_model(model, "cpu").classes == ("land", "lake")
    assert {path: path.read_bytes() for path in model.rglob("*") if path.is_file()} == before


def test_what_a_killed_predict_left_goes_with_the_next(sound):
    scene, maps = min(sound.data.glob("test/images/*")), sound.folder / "maps"
    predict = "predict", sound.folder / "model", scene, "-o", maps
    killed = Running(*predict, "--probabilities", prepare=partial(die_at_move, 1))
    assert killed.wait() == -signal.SIGKILL
    assert len(list(maps.glob(".*.partial"))) == len(list(maps.glob("*.tif"))) == 1
    with replacing(maps) as (live, _):
        assert {*maps.iterdir()} - {maps / ".cryobench"} == {live}
        assert run_cli(*predict).status == 0
        assert list(maps.glob(".*.partial")) == [live]


def test_a_file_system_without_locks_takes_files(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with replacing(tmp_path) as (_, made):
        (made / "map.tif").touch()
        recover(tmp_path)
    assert list(tmp_path.iterdir()) == [tmp_path / "map.tif"]


def test_a_changed_format_number_is_damage_like_any_other(sound, intact):
    for path in (*sound.store.glob("cache/*.json"), *sound.store.glob("patches/*/pack.json")):
        path.write_bytes(path.read_bytes().replace(b'"format":1', b'"format":3'))
    assert "is damaged" in sound.run().err
    assert sound.table() == intact.table()


def test_an_edited_mask_is_noted_wherever_the_old_score_is_given(sound, intact):
    export = ["export", "--dataset", "lakes", "-o", sound.folder / "model", "--force"]
    assert "has changed" not in sound.command("aggregate").err
    flip_one_label(sound.data / "test/masks/basin011.tif")
    note = "its data has changed since it was ingested (in basin011)"
    for command in (["evaluate"], ["aggregate"], export):
        assert note in sound.command(*command).err
    assert note in sound.table()[0]["data_warnings"]
    assert note in cryobench.read_results(sound.params).cells[0]["data_warnings"]
    assert note in (sound.store / "report/index.html").read_text()
    assert "its data has changed" in (sound.folder / "model/README.md").read_text()
    (sound.data / "test/masks/basin011.tif").unlink()
    assert "can no longer be read" in sound.command("aggregate").err
    shutil.rmtree(sound.data)
    sound.command("aggregate")
    assert sound.table() == intact.table()


def test_glaciological_scores_that_fail_say_why(fresh, unbroken, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr("cryobench.evaluation.metrics.boundary_counts", lambda *_: 1 / 0)
        fresh.run()
    why = "its glaciological scores could not be worked out: ZeroDivisionError"
    assert why in fresh.table()[0]["warnings"]
    assert why in (fresh.store / "report/index.html").read_text()
    fresh.run()
    assert fresh.table() == unbroken.table


def test_a_truncated_ingest_cache_is_made_again(sound, intact):
    [path] = sound.store.glob("cache/*.json")
    path.write_bytes(path.read_bytes()[:100])
    sound.run()
    assert sound.table() == intact.table()
