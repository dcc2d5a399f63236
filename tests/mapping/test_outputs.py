"""`predict` loses none of her work, and its tables always agree with the folder's maps."""

import csv
import io
import json
import multiprocessing
import os
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from pyogrio import read_info
from pyogrio.raw import read
from rasterio.transform import from_origin

import cryobench
from cryobench.core.tiling import Box
from cryobench.datasets.synthetic import write_raster
from cryobench.geo.surface import Georeference, Surface
from cryobench.predict import records
from cryobench.predict.map_files import Draft, staging
from cryobench.predict.zonal import ZoneArea
from cryobench.storage.guard import OverwriteGuard
from tests.support.maps import CRS, block, rows_of
from tests.support.outlines import write_polygons
from tests.support.studies import rewrite_record, run_cli

GRID = from_origin(1000, 9000, 10, 10)
PIXEL_KM2 = 1e-4


@pytest.fixture
def maps(tmp_path):
    return tmp_path / "maps"


@pytest.fixture
def new_scene(scene, tmp_path):
    def new_scene(name, shift=0, values=scene[0]):
        path = tmp_path / "scenes" / f"{name}.tif"
        write_raster(path, np.roll(values, shift, axis=2), scene[1], crs=CRS, transform=GRID)
        return path

    return new_scene


@pytest.fixture
def zones(tmp_path):
    """The map's west and east halves, and a place beside it."""
    boxes = [block(0, left, 48, left + 24, GRID) for left in (0, 24, 60)]
    return write_polygons(tmp_path / "z.gpkg", boxes, CRS, name=["west", "east", "beyond"])


def classes_of(path):
    with rasterio.open(path) as file:
        return file.read(1)


def correct_by_hand(path, in_place=True):
    """Paints a lake, as a GIS's editor does or as a new file with no tags."""
    values = classes_of(path)
    values[:20, :20] = 1
    if not in_place:
        return write_raster(path, values[None], crs=CRS, transform=GRID, nodata=255)
    with rasterio.open(path, "r+", IGNORE_COG_LAYOUT_BREAK="YES") as file:
        return file.write(values, 1)


def assert_tables_agree(maps, stems, has_zones=False):
    """With a plain count of each map's pixels."""
    lakes = {stem: classes_of(maps / f"{stem}.tif") == 1 for stem in stems}
    rows = [row for row in rows_of(maps / "areas.csv") if row["class"] == "lake"]
    assert sorted(row["scene"] for row in rows) == sorted(stems)
    for row in rows:
        assert float(row["area_km2"]) == pytest.approx(lakes[row["scene"]].sum() * PIXEL_KM2)
    if has_zones:
        rows = [
            r for r in rows_of(maps / "zones.csv") if (r["zone"], r["class"]) == ("west", "lake")
        ]
        found = sorted((row["scene"], int(row["pixels"])) for row in rows)
        assert found == sorted((stem, own[:, :24].sum()) for stem, own in lakes.items())


@pytest.mark.parametrize("in_place", [True, False])
def test_a_corrected_map_is_kept_and_counted_as_it_is(predict, new_scene, maps, zones, in_place):
    predict(first := new_scene("a"), "--areas", "--zones", zones)
    correct_by_hand(maps / "a.tif", in_place)
    hers = (maps / "a.tif").read_bytes()
    assert "a.tif was edited" in predict(first, new_scene("b", 5), status=1).err
    assert (maps / "a.tif").read_bytes() == hers
    assert_tables_agree(maps, "ab")
    west = next(r for r in rows_of(maps / "zones.csv") if r["class"] == "lake")
    assert int(west["pixels"]) == (classes_of(maps / "a.tif")[:, :24] == 1).sum()
    assert ("was edited" in west["warnings"], west["bias_percent"]) == (True, "")

    predict(first, "--force")
    assert (maps / "kept/a.tif").read_bytes() == hers
    assert_tables_agree(maps, "ab")
    assert {row["warnings"] for row in rows_of(maps / "areas.csv")} == {""}


def test_a_map_that_points_belong_to_keeps_its_pixels(predict, new_scene, maps, tmp_path):
    predict(first := new_scene("a"))
    cryobench.sample(maps / "a.tif", 60, tmp_path / "points.gpkg")
    sampled = classes_of(maps / "a.tif")
    predict(first, "--polygons")
    said = predict(first, "--min-area", "200px", status=2).err
    assert "a.tif would change, and the points in points.gpkg" in said
    np.testing.assert_array_equal(classes_of(maps / "a.tif"), sampled)
    predict(first, "--min-area", "200px", "--force")
    np.testing.assert_array_equal(classes_of(maps / "kept/a.tif"), sampled)
    predict(first)


def test_a_map_made_again_keeps_its_zones_and_its_files(predict, new_scene, maps, zones):
    predict(new_scene("a"), "--areas", "--zones", zones, "--polygons", "--doubt", "--quicklook")
    zones.unlink()
    (maps / "a.quicklook.png").write_bytes(b"hers")
    before = (maps / "a.doubt.tif").read_bytes()
    assert "since you edited it: a.quicklook.png" in predict(new_scene("a", 9)).err
    assert_tables_agree(maps, "a", has_zones=True)
    assert "zone" in read_info(maps / "a.gpkg")["fields"]
    assert (maps / "a.doubt.tif").read_bytes() != before
    assert (maps / "a.quicklook.png").read_bytes() == b"hers"
    assert not (maps / "kept").exists()


def as_a_spreadsheet_saves(text, delimiter, encoding):
    saved = io.StringIO()
    csv.writer(saved, delimiter=delimiter).writerows(csv.reader(text.splitlines()))
    return saved.getvalue().replace("007", "7").encode(encoding)


@pytest.mark.parametrize("form", [(",", "cp1252"), (";", "utf-8-sig"), ("\t", "utf-16")])
def test_a_table_saved_again_is_kept_and_made_anew(predict, new_scene, maps, zones, form):
    predict(new_scene("007"), new_scene("Glaciär", 3), "--areas", "--zones", zones)
    hers = {}
    for name in ("areas.csv", "zones.csv"):
        hers[name] = as_a_spreadsheet_saves((maps / name).read_text(), *form)
        (maps / name).write_bytes(hers[name])
    predict(new_scene("007", 11))
    assert_tables_agree(maps, ["007", "Glaciär"], has_zones=True)
    assert {path.name: path.read_bytes() for path in (maps / "kept").iterdir()} == hers


def test_her_own_table_of_that_name_stays(predict, new_scene, maps):
    maps.mkdir()
    (maps / "areas.csv").write_text("lake,km2\nImja,1.3\n")
    predict(new_scene("a"))
    assert "other columns" in predict(new_scene("a"), "--areas", status=2).err
    assert (maps / "areas.csv").read_text() == "lake,km2\nImja,1.3\n"


def test_tables_follow_maps_that_are_deleted_renamed_or_copied(predict, new_scene, maps, zones):
    predict(*(new_scene(n, ord(n)) for n in "abc"), "--areas", "--zones", zones)
    before = (maps / "areas.csv").read_bytes()
    (maps / "a.tif").unlink()
    (maps / "b.tif").rename(maps / "x.tif")
    assert "areas.csv no longer has rows for a, b" in predict(new_scene("d"), "--zones", zones).err
    assert_tables_agree(maps, "xcd", has_zones=True)
    assert (maps / "kept/areas.csv").read_bytes() == before

    shutil.rmtree(maps / "kept")
    shutil.copytree(maps.rename(maps.with_name("old")), maps, copy_function=shutil.copyfile)
    predict(new_scene("c", 1))
    assert_tables_agree(maps, "xcd", has_zones=True)
    assert not (maps / "kept").exists()


def test_a_scene_does_not_work_out_the_others_rows_again(
    model, new_scene, maps, zones, monkeypatch
):
    loaded, real, asked = cryobench.load_model(model), records.record_of, []
    monkeypatch.setattr(records, "record_of", lambda f, stem: asked.append(stem) or real(f, stem))
    for shift, name in enumerate("abcbd"):
        asked.clear()
        loaded.write_map(new_scene(name, shift), maps, areas=True, zones=zones)
        assert set(asked) == {name}
    assert_tables_agree(maps, "abcd", has_zones=True)


def test_ground_that_was_not_seen_has_no_area(predict, new_scene, scene, maps, zones):
    clouded = scene[0].astype(np.float32)
    clouded[:, :, 30:] = np.nan
    scenes = new_scene("a", values=clouded), new_scene("b", values=clouded * np.nan)
    assert "b.tif: nothing was observed" in predict(*scenes, "--areas", "--zones", zones).out
    lake = classes_of(maps / "a.tif") == 1

    def figures(row):
        return [row[name] and pytest.approx(float(row[name])) for name in ("area_km2", "seen_km2")]

    found = {
        (row["scene"], row.get("zone")): figures(row)
        for row in rows_of(maps / "areas.csv") + rows_of(maps / "zones.csv")
        if row["class"] == "lake"
    }
    assert found.pop(("a", None)) == ["", lake.sum() * PIXEL_KM2]
    assert found.pop(("a", "west")) == [lake[:, :24].sum() * PIXEL_KM2] * 2
    assert found.pop(("a", "east")) == ["", lake[:, 24:].sum() * PIXEL_KM2]
    assert list(found.values()) == [["", ""]] * 5


def test_a_gap_counts_against_each_classs_own_area():
    # 0.5 km2 is unseen: under a hundredth of the land, and as much as all the lake.
    area = ZoneArea({}, {"land": 99.0, "lake": 0.5}, 0.995)
    assert (area.whole_km2("land"), area.whole_km2("lake")) == (99, None)


def predict_into(model, scenes, maps, zones, outcomes):
    outcomes.put(run_cli("predict", model, *scenes, "-o", maps, "--areas", "--zones", zones).out)


def test_commands_that_share_a_folder_leave_every_map_that_they_report(
    model, new_scene, maps, zones, tmp_path
):
    own = [[new_scene(f"{side}{n}", n) for n in range(6)] for side in "ab"]
    rival = tmp_path / "rivals"
    rival.mkdir()
    # Other files of the same names, which only one command may map.
    own[1] = [shutil.copy(b, rival / a.name) for a, b in zip(*own, strict=True)] + own[1]
    context = multiprocessing.get_context("fork")
    outcomes = context.SimpleQueue()
    commands = [
        context.Process(target=predict_into, args=(model, scenes, maps, zones, outcomes))
        for scenes in own
    ]
    for command in commands:
        command.start()
    for command in commands:
        command.join()
    assert [command.exitcode for command in commands] == [0, 0]
    assert (outcomes.get() + outcomes.get()).count("% observed") == 12
    assert_tables_agree(maps, [f"{side}{n}" for side in "ab" for n in range(6)], has_zones=True)


def test_every_file_of_an_unfit_model_says_so(predict, model, new_scene, maps, zones):
    record = json.loads((model / "model.json").read_text())
    rewrite_record(model / "model.json", record | {"unfit": ["it maps no lake"]})
    options = "--areas", "--zones", zones, "--polygons", "--doubt", "--probabilities"
    said = "the model is not fit for use: it maps no lake"
    assert predict(new_scene("a"), new_scene("b"), *options).err.count(said) == 1
    for name in ("a.tif", "a.doubt.tif", "a.probabilities.tif"):
        with rasterio.open(maps / name) as file:
            assert file.tags()["WARNINGS"] == said
    assert said in read_info(maps / "a.gpkg")["layer_metadata"]["DESCRIPTION"]
    rows = rows_of(maps / "areas.csv") + rows_of(maps / "zones.csv")
    assert {row["warnings"] for row in rows} == {said}


def test_a_map_that_she_moves_away_is_made_again_with_its_zones(predict, new_scene, maps, zones):
    predict(first := new_scene("a"), "--areas", "--zones", zones)
    (maps / "a.tif").rename(maps.with_name("mine.tif"))
    predict(first)
    assert_tables_agree(maps, "a", has_zones=True)


def test_a_map_under_another_name_keeps_its_own_zones_and_date(predict, new_scene, maps, zones):
    others = write_polygons(
        zones.with_name("o.gpkg"), [block(0, 0, 9, 9, GRID)], CRS, name=["west"]
    )
    predict(new_scene("a_2019-08-01"), "--areas", "--zones", zones)
    predict(new_scene("b_2020-08-01", 7), "--zones", others)
    (maps / "a_2019-08-01.tif").replace(maps / "b_2020-08-01.tif")
    predict(new_scene("c"), "--zones", zones)
    assert_tables_agree(maps, ["b_2020-08-01", "c"], has_zones=True)
    assert {(r["date"], r["warnings"]) for r in rows_of(maps / "areas.csv")[:2]} == {
        ("2019-08-01", "")
    }


def test_maps_without_records_are_never_given_other_zones(predict, new_scene, maps, zones):
    predict(new_scene("a"), "--zones", zones)
    predict(new_scene("b"), "--zones", zones, "--zone-where", "name = 'east'", "--polygons")
    before = (maps / "zones.csv").read_bytes()
    shutil.rmtree(maps / ".cryobench")
    assert "are not known" in predict(new_scene("b", 4)).err
    assert rows_of(maps / "zones.csv") == []
    assert (maps / "kept/zones.csv").read_bytes() == before
    # Its polygons are of the earlier map.
    assert [(folder / "b.gpkg").exists() for folder in (maps, maps / "kept")] == [False, True]


@pytest.mark.parametrize("is_edited", [True, False])
def test_a_series_tells_a_corrected_map_from_one_saved_again(predict, new_scene, maps, is_edited):
    predict(*(new_scene(f"a_{year}-08-01") for year in (2019, 2020)), "--areas")
    rasterio.shutil.copy(path := maps / "a_2020-08-01.tif", plain := maps / "plain", "GTiff")
    plain.replace(path)
    if is_edited:
        correct_by_hand(path)
    found = cryobench.series(maps)
    assert any("was edited" in warning for warning in found.warnings) == is_edited
    assert (found.areas[-1].get("bias_percent") is None) == is_edited
    assert_tables_agree(maps, ["a_2019-08-01", "a_2020-08-01"])


def test_what_a_gis_holds_beside_a_file_is_not_lost(predict, new_scene, maps):
    predict(first := new_scene("a"), "--polygons")
    (maps / "a.tif.aux.xml").write_text("<PAMDataset>hers</PAMDataset>")
    (maps / os.fsdecode(b"caf\xe9.tif")).touch()
    with closing(sqlite3.connect(maps / "a.gpkg")) as database:
        database.executescript("PRAGMA journal_mode=wal; DELETE FROM polygons WHERE value = 0")
        assert "Close it in your GIS" in predict(first, "--polygons", "--force", status=2).err
    predict(first, "--polygons", "--areas", "--force")
    assert set(read(maps / "kept/a.gpkg")[3][0]) == {"lake"}
    assert "hers" in (maps / "kept/a.tif.aux.xml").read_text()


def test_a_raster_that_lost_pixels_on_the_disk_is_not_published(tmp_path):
    def write():
        with (
            staging(OverwriteGuard(tmp_path, "a")) as (scratch, made),
            closing(
                Draft(scratch / "a", Surface(Georeference(), (4, 4)), ["class"], {"ice": "#ffffff"})
            ) as draft,
        ):
            draft.write(Box(0, 0, 4, 4), np.zeros((1, 4, 4), np.uint8))
            # A lost block reads as no data.
            draft.file.write(np.full((1, 1, 4), 255, np.uint8), window=((0, 1), (0, 4)))
            draft.publish(made / "a.tif", {})

    with pytest.raises(cryobench.CryobenchError, match="a part of a file was lost"):
        write()
    assert not list(tmp_path.iterdir())
