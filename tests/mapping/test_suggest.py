"""Where to label next: on a scene whose doubtful places are known, and against plain versions."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from pyproj import Transformer
from rasterio.transform import from_origin

import cryobench
from cryobench.analysis import candidates, contact_sheet
from cryobench.core.labels import NO_DATA, Pixels, combine
from cryobench.core.tiling import Box
from cryobench.datasets.synthetic import write_raster
from cryobench.experiment.study import Study
from cryobench.inference.labelled import Looks
from cryobench.inference.records import Normalisation
from cryobench.models.encoders.families.pixels import LocalStatistics
from tests.support.maps import block, on_grid
from tests.support.outlines import write_polygons
from tests.support.sharing import made_once
from tests.support.studies import rewrite_record, run_cli

CRS, GRID, SIDE = "EPSG:32645", from_origin(5e5, 3e6, 10, 10), 192
BANDS, CLASSES = ("green", "nir"), ("land", "lake")
# Each is land in one band and lake in the other, so the trees of a forest disagree there.
PUZZLES = np.s_[20:60, 16:56], np.s_[130:170, 16:56]
LABELLED = [(row, col) for row in range(4, SIDE, 12) for col in (76, 80, 120, 170)]


def ground(puzzles=True, seed=0):
    """Land on the left, and a lake from column 100."""
    image = np.full((2, SIDE, SIDE), 500.0)
    image[:, :, 100:] = 2000
    for band, part in enumerate(PUZZLES * puzzles):
        image[band][part] = 2000
    return (image + np.random.default_rng(seed).normal(0, 20, image.shape)).astype(np.float32)


def scene(name, image, crs=CRS, transform=GRID, **more):
    write_raster(Path(name), image, BANDS, crs=crs, transform=transform, **more)
    return name


def settings(*masks):
    declared = {"images": "scenes/*.tif", "masks": ["first.gpkg", *masks], "bands": BANDS}
    return {
        "device": "cpu",
        "grid": {"datasets": ["own"], "encoders": ["forest"], "seeds": [0]},
        "datasets": {"own": declared | {"classes": {"land": 0, "lake": 1}}},
    }


@pytest.fixture(scope="session")
def _clicked(tmp_path_factory):
    def make(folder):
        scene(folder / "scenes/a.tif", ground())
        points = [on_grid(shapely.Point(col + 0.5, row + 0.5), GRID) for row, col in LABELLED]
        classes = np.array([CLASSES[col >= 100] for _, col in LABELLED], object)
        write_polygons(folder / "first.gpkg", points, CRS, **{"class": classes})
        (folder / "params.yaml").write_text(json.dumps(settings()))
        cryobench.run(folder / "params.yaml")
        cryobench.export(folder / "params.yaml", "own", folder / "model")

    return made_once(tmp_path_factory, "clicked", make)


@pytest.fixture
def study(_clicked, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(_clicked, tmp_path / "study"))


def suggested(*arguments, n=2, out="next.gpkg", status=0):
    outcome = run_cli("suggest", "model", *arguments, "-n", n, "-o", out)
    assert outcome.status == status, outcome.err
    return outcome.err if status else table(out)


def table(path):
    meta, _, shapes, values = pyogrio.raw.read(path)
    xy = shapely.get_coordinates(shapely.from_wkb(shapes)).T
    cols, rows = ~GRID @ tuple(
        Transformer.from_crs(meta["crs"], CRS, always_xy=True).transform(*xy)
    )
    fields = {name: own.tolist() for name, own in zip(meta["fields"], values, strict=True)}
    pixels = list(zip(np.floor(rows).astype(int), np.floor(cols).astype(int), strict=True))
    return SimpleNamespace(fields=fields, pixels=pixels, rows=rows, cols=cols, xy=xy)


def fill_in(path, classes):
    """As a GIS would: the spatial index's triggers call functions that only it has."""
    with closing(sqlite3.connect(path)) as database, database:
        for name in "IsEmpty", "MinX", "MaxX", "MinY", "MaxY":
            database.create_function(f"ST_{name}", 1, lambda _: 0)
        update = "UPDATE points SET class = ? WHERE rank = ?"
        database.executemany(update, [(name, rank) for rank, name in enumerate(classes, 1)])


def labels_by_scene(*masks):
    Path("params.yaml").write_text(json.dumps(settings(*masks)))
    found = {}
    for sample in Study.from_file(Path("params.yaml"), ()).datasets["own"].find(Path()).samples:
        with sample.open() as reader:
            labels = combine(reader.read(Box(0, 0, *reader.shape))).labels
        found[sample.name] = {tuple(at): labels[*at] for at in np.argwhere(labels < NO_DATA)}
    return found


def only(*pixels):
    """A cloud mask that hides all else."""
    mask = np.ones((1, SIDE, SIDE), np.uint8)
    for part in pixels:
        mask[0][part] = 0
    write_raster(Path("cloud.tif"), mask, crs=CRS, transform=GRID)
    return "--cloud-mask", "cloud.tif"


def test_two_points_go_inside_the_two_doubtful_places(study):
    found = suggested("scenes/a.tif")
    for (row, col), (rows, cols) in zip(sorted(found.pixels), PUZZLES, strict=True):
        assert rows.start < row < rows.stop - 1
        assert cols.start < col < cols.stop - 1
    assert_allclose([found.rows % 1, found.cols % 1], 0.5, atol=1e-6)
    assert found.fields == {"rank": [1, 2], "class": [None, None], "scene": ["a", "a"]}
    with closing(sqlite3.connect("next.gpkg")) as database:
        offered = database.execute(
            "SELECT table_name, column_name, value FROM gpkg_data_columns JOIN "
            "gpkg_data_column_constraints USING (constraint_name)"
        )
        assert sorted(offered) == [("points", "class", "lake"), ("points", "class", "land")]
    model = cryobench.load_model("model")
    assert table(cryobench.suggest(model, "scenes/a.tif", 2, "again.gpkg")).pixels == found.pixels


def test_the_scene_with_the_doubt_gets_the_points(study):
    plain = scene("plain.tif", ground(puzzles=False), transform=GRID @ GRID.translation(500, 0))
    assert suggested(plain, "scenes/a.tif").fields["scene"] == ["a", "a"]


def test_points_go_back_into_masks_from_scenes_in_two_systems(study):
    polar = from_origin(-2e5, -2e6, 10, 10)
    scene("scenes/b.tif", ground(seed=1), "EPSG:3413", polar)
    before, found = labels_by_scene(), suggested("scenes/a.tif", "scenes/b.tif", n=12)
    assert labels_by_scene("next.gpkg") == before
    fill_in("next.gpkg", answers := ["lake", "land", None] * 4)
    north = ~polar @ Transformer.from_crs(4326, 3413, always_xy=True).transform(*found.xy)
    assert set(found.fields["scene"]) == {"a", "b"}
    for n, (stem, answer) in enumerate(zip(found.fields["scene"], answers, strict=True)):
        if answer:
            pixel = found.pixels[n] if stem == "a" else (int(north[1][n]), int(north[0][n]))
            before[stem][pixel] = CLASSES.index(answer)
    assert labels_by_scene("next.gpkg") == before
    assert cryobench.run("params.yaml").cells[0]["status"] == "done"


def test_two_dates_of_one_place_are_told_apart_by_a_file_each(study):
    later = scene("scenes/b.tif", ground(seed=1))
    both = run_cli("suggest", "model", "scenes/a.tif", later, "-n", 3, "-o", "next.gpkg")
    assert "several scenes cover the ground of 3 points" in both.err
    Path("next").mkdir()
    assert "several" not in run_cli("suggest", "model", later, "-n", 1, "-o", "next/b.gpkg").err
    fill_in("next/b.gpkg", ["lake"])
    expected = labels_by_scene()
    expected["b"][table("next/b.gpkg").pixels[0]] = 1
    assert labels_by_scene("next/{stem}.gpkg") == expected


def test_no_pixel_is_at_or_beside_a_label_or_hidden(study):
    # Of these 7 by 7 pixels, 5 by 5 are at or beside the label in their middle.
    row, col = LABELLED[22]
    clear = only(np.s_[row - 3 : row + 4, col - 3 : col + 4])
    ring = {(row + down, col + across) for down in range(-3, 4) for across in range(-3, 4)}
    ring = {(r, c) for r, c in ring if max(abs(r - row), abs(c - col)) == 3}
    assert set(suggested("scenes/a.tif", *clear, n=24).pixels) == ring
    assert "there are 24 pixels" in suggested("scenes/a.tif", *clear, n=25, status=2)

    write_polygons(Path("area.gpkg"), [block(row - 9, col - 9, row + 30, col + 30, GRID)], CRS)
    area = "--area", "area.gpkg"
    assert set(suggested("scenes/a.tif", *clear, *area, n=24).pixels) == ring
    # Another date of that ground has no labels.
    later = scene("later.tif", ground(seed=2))
    assert len(set(suggested(later, *clear, n=49).pixels)) == 49


def test_pixels_with_no_data_are_left_out(study):
    image = ground()
    image[:, :, :100] = np.nan
    assert suggested(scene("gap.tif", image), n=40).cols.min() > 100


def test_the_export_describes_the_labels_that_were_trained_on(study):
    record = cryobench.load_model("model").record
    mean, std = (np.reshape(own, (2, 1, 1)) for _, own in record.normalisation)
    values = ((ground() - mean) / std)[:, *np.transpose(LABELLED)].T
    noted = record.labelled.described(Looks(record.spec, record.normalisation))
    assert len(LABELLED) / 2 < len(noted) < len(LABELLED)
    assert np.abs(noted[:, None, :2] - values).max(axis=2).min(axis=1).max() < 1e-3
    assert sum(tile.is_labelled().sum() for tile in record.labelled.tiles) == len(LABELLED)


def test_an_export_with_no_note_of_its_labels_serves_too(study):
    record = json.loads(Path("model/model.json").read_text())
    del record["labelled"]
    rewrite_record(Path("model/model.json"), record)
    outcome = run_cli("suggest", "model", "scenes/a.tif", "-n", 2, "-o", "next.gpkg")
    assert "no note of its labels" in outcome.err
    assert sorted(row > 100 for row, _ in table("next.gpkg").pixels) == [False, True]


def test_a_network_suggests_too(model, learned, tmp_path):
    scenes = sorted(learned.data.glob("test/images/*"))
    training = min(learned.data.glob("train/images/*"))
    with pytest.raises(cryobench.CryobenchError, match="there are 0 pixels"):
        cryobench.suggest(model, training, 1, tmp_path / "next.gpkg")
    bands = cryobench.load_model(model).bands
    with rasterio.open(scenes[0]) as file:
        write_raster(new := tmp_path / "new.tif", file.read(), bands, crs=CRS, transform=GRID)
    chances = cryobench.load_model(model).predict(new, probabilities=True).min(axis=0)
    found = table(cryobench.suggest(model, new, 5, tmp_path / "next.gpkg"))
    assert np.median(chances[*np.transpose(found.pixels)]) > np.median(chances)


def test_a_file_that_was_filled_in_is_not_replaced(study):
    suggested("scenes/a.tif")
    suggested("scenes/a.tif", n=3)
    fill_in("next.gpkg", ["lake"])
    assert "was edited" in suggested("scenes/a.tif", status=2)
    assert "not from this command" in suggested("scenes/a.tif", out="first.gpkg", status=2)
    assert suggested("scenes/a.tif", "--force").fields["class"] == [None, None]
    assert table("kept/next.gpkg").fields["class"] == ["lake", None, None]


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        ("scenes/a.tif", {"n": 0}, "from 1 to 500"),
        ("scenes/a.tif", {"n": 501}, "from 1 to 500"),
        ("scenes/a.tif", {"out": "next.shp"}, "ends in .gpkg"),
        ("scenes/a.tif", {"out": "absent/next.gpkg"}, "no folder absent"),
        ("absent.tif", {}, "absent.tif"),
        ("small.tif", {"n": 101}, "there are 100 pixels"),
        ("nowhere.tif", {}, "Georeference it"),
    ],
)
def test_bad_input_is_refused_before_any_scene_is_mapped(
    study, monkeypatch, image, options, message
):
    scene("small.tif", ground()[:, :10, :10])
    scene("nowhere.tif", ground(), None, None)
    monkeypatch.delattr("cryobench.predict.prediction.Prediction.__iter__")
    assert message in suggested(image, status=2, **options)
    assert not list(Path().glob("next.*"))


def test_the_sheet_marks_each_pixel(tmp_path):
    image = np.zeros((1, 60, 60), np.float32)
    image[0, 2, 57] = image[0, 40:, :30] = 1
    held = SimpleNamespace(
        shape=(60, 60),
        read=lambda box: Pixels(image[:, *box.slices], np.zeros(box[2:], np.uint8)),
    )
    places = [contact_sheet.surroundings(held, *at) for at in [(2, 57), (39, 10)]]
    contact_sheet.write_sheet(tmp_path / "sheet.png", places, ["a", "long" * 40], ["nir"])
    sheet = np.array(Image.open(tmp_path / "sheet.png"))
    marks = np.argwhere((sheet == (255, 230, 0)).all(axis=2))
    for is_right, grey in (False, 255), (True, 0):
        own = marks[(marks[:, 1] > sheet.shape[1] / 2) == is_right]
        row, col = np.ceil(own.mean(axis=0)).astype(int)
        assert (sheet[row - 2 : row + 2, col - 2 : col + 2] == grey).all()
        assert (sheet[row + 2, col] == 255 - grey).all()


def looks_of(bands):
    channels = [SimpleNamespace(index=index) for index in range(bands)]
    spec = SimpleNamespace(model=SimpleNamespace(encoder=SimpleNamespace(channels=channels)))
    return Looks(spec, Normalisation(mean=(1,) * bands, std=(2,) * bands))


def test_looks_are_the_forests_local_statistics_of_the_pixels_with_data():
    image = np.random.default_rng(0).normal(1, 2, (3, 30, 40)).astype(np.float32)
    [[expected]] = LocalStatistics((1, 4, 12))(torch.tensor((image[None, :, :, :33] - 1) / 2))
    labels = np.zeros((30, 40), np.uint8)
    image[:, :, 33:], labels[:, 33:] = np.nan, NO_DATA
    rows, cols = np.array([0, 15, 29, 7]), np.array([0, 16, 32, 30])
    found = looks_of(3).of(Pixels(image, labels), rows, cols)
    assert_allclose(found, expected[:, rows, cols].T, atol=1e-4)


def test_doubt_is_one_less_the_lead_of_the_likeliest_class():
    chances = np.array([[0.2, 0.5, 0.3], [0.7, 0.1, 0.2], [0, 0, 1], [np.nan] * 3]).T
    assert_allclose(candidates.doubts_of(chances), [0.8, 0.5, 0.001, np.nan])


def test_the_pool_keeps_the_lowest_lots_however_the_scene_is_cut(monkeypatch):
    monkeypatch.setattr(candidates, "SMALLEST_POOL", 50)
    doubts = np.random.default_rng(1).uniform(size=(60, 30))
    lots = np.random.default_rng(0).standard_exponential(doubts.shape) / doubts**candidates.POWER
    pool = candidates.Pool(1, looks_of(1))
    for top in range(0, 60, 20):
        pixels = Pixels(np.ones((1, 20, 30)), np.zeros((20, 30), np.uint8))
        pool.add(7, Box(top, 100, 20, 30), pixels, doubts[top : top + 20])
    rows, cols = np.unravel_index(lots.argsort(axis=None)[:50], lots.shape)
    assert_array_equal(pool.held.places.T, [[7] * 50, rows, cols + 100])


def test_a_crowd_unlike_the_labels_comes_before_their_twins_and_an_oddity():
    looks = np.array([0.0] * 9 + [5] * 4 + [-3] * 3 + [12])[:, None]
    chosen = candidates.choose(looks, np.ones(17), np.array([[0.0]]), 4)
    assert looks[chosen, 0].tolist() == [5, -3, 12, 0]


def test_the_choice_is_that_of_a_plain_greedy_search():
    rng = np.random.default_rng(0)
    looks, doubts, labelled = rng.normal(size=(40, 3)), rng.random(40), rng.normal(size=(4, 3))

    def cost(chosen):
        known = [*labelled, *looks[chosen]]
        return doubts @ [min(np.linalg.norm(own - other) for other in known) for own in looks]

    chosen = []
    for _ in range(6):
        now = cost(chosen)
        chosen.append(max(range(40), key=lambda n: doubts[n] * (now - cost([*chosen, n]))))
    assert candidates.choose(looks, doubts, labelled, 6) == chosen
