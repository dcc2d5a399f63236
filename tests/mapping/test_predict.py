import csv
import json
import threading
import time

import numpy as np
import pytest
import rasterio
import shapely
from PIL import Image
from pyogrio.raw import read
from pyproj import Geod, Transformer
from rasterio.control import GroundControlPoint
from rasterio.rpc import RPC
from rasterio.transform import Affine, from_origin

import cryobench
from cryobench.datasets.synthetic import write_raster
from cryobench.geo.scenes import Scene
from cryobench.inference.windows import Predictor
from tests.support.studies import rewrite_record

UTM = {"crs": "EPSG:32645", "transform": from_origin(5e5, 31e5, 10, 10)}


def polynomial(term):
    return [float(index == abs(term)) * (term >= 0 or -1) for index in range(20)]


PLACES = {
    "utm": UTM,
    "polar": {"crs": "EPSG:3031", "transform": from_origin(-240, 240, 10, 10)},
    "date line": {"crs": "EPSG:4326", "transform": from_origin(179.995, 80, 4e-4, 1e-4)},
    "mercator": {"crs": "EPSG:3857", "transform": from_origin(0, 1e7, 25, 25)},
    "rotated": UTM | {"transform": UTM["transform"] @ Affine.rotation(30)},
    "control points": {
        "crs": "EPSG:4326",
        "gcps": [
            GroundControlPoint(row, col, -50 + 2e-4 * col, 69 - 1e-4 * row + 1e-5 * col)
            for row in (0, 48)
            for col in (0, 48)
        ],
    },
    "control points across 180": {
        "crs": "EPSG:4326",
        "gcps": [
            GroundControlPoint(row, col, (179.99 + 4e-4 * col + 180) % 360 - 180, -80 - 1e-4 * row)
            for row in (0, 48)
            for col in (0, 48)
        ],
    },
    "too few points": {"crs": "EPSG:4326", "gcps": [GroundControlPoint(0, 0, 10, 60)]},
    "rpcs": {
        "rpcs": RPC(
            *(100, 500, 28, 0.002, polynomial(0), polynomial(-2), 24, 24),
            *(87, 0.002, polynomial(0), polynomial(1), 24, 24),
        )
    },
    "no crs": {"transform": UTM["transform"]},
    "none": {},
}


def mapped(tmp_path, name="a"):
    with rasterio.open(tmp_path / "maps" / f"{name}.tif") as file:
        return file.read(1)


def areas(tmp_path):
    with (tmp_path / "maps/areas.csv").open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("place", PLACES)
def test_georeferencing_is_kept_and_areas_are_true(predict, scene, tmp_path, place):
    write_raster(tmp_path / "a.tif", *scene, **PLACES[place])
    with rasterio.open(tmp_path / "a.tif", "r+") as file:
        file.update_tags(AREA_OR_POINT="Point")
    predict(tmp_path / "a.tif", "--polygons", "--areas", "--probabilities")

    def georeferencing(path):
        with rasterio.open(path) as file:
            points, crs = file.gcps
            corners = [(p.row, p.col, p.x, p.y) for p in points]
            return file.crs, file.transform, corners, crs, file.rpcs and file.rpcs.to_dict()

    for name in ("a.tif", "a.probabilities.tif"):
        assert georeferencing(tmp_path / "maps" / name) == georeferencing(tmp_path / "a.tif")
    facts, _, shapes, (names, values, km2) = read(tmp_path / "maps/a.gpkg")
    assert set(zip(names, values, strict=True)) == {("land", 0), ("lake", 1)}
    assert [int(row["pixels"]) for row in areas(tmp_path)] == np.bincount(
        mapped(tmp_path).flat
    ).tolist()
    if place in ("none", "no crs", "too few points"):
        assert np.isnan(km2).all()
        assert {row["area_km2"] for row in areas(tmp_path)} == {""}
        return
    degrees = Transformer.from_crs(facts["crs"], 4326, always_xy=True).transform
    polygons = shapely.transform(
        shapely.orient_polygons(shapely.from_wkb(shapes)), degrees, interleaved=False
    )
    geodesic = [abs(Geod(ellps="WGS84").geometry_area_perimeter(p)[0]) / 1e6 for p in polygons]
    assert km2 == pytest.approx(geodesic, rel=2e-3)
    assert 0.1 < km2.sum() < 0.4
    for row in areas(tmp_path):
        assert float(row["area_km2"]) == pytest.approx(km2[names == row["class"]].sum(), rel=1e-4)


def test_the_map_is_a_cog_with_names_colours_and_polygons_on_its_pixels(predict, scene, tmp_path):
    image, names = scene
    write_raster(tmp_path / "a.tif", np.tile(image, (1, 12, 1)), names, **UTM)
    predict(tmp_path / "a.tif", "--polygons", "--quicklook")
    with rasterio.open(tmp_path / "maps/a.tif") as file:
        assert file.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        assert (file.overviews(1), file.nodata, file.dtypes) == ([2], 255, ("uint8",))
        assert (file.tags()["CLASS_1"], file.colormap(1)[1]) == ("lake", (0, 0x72, 0xB2, 255))
        rasterio.shutil.copy(file, tmp_path / "as.vrt", driver="VRT")
    assert "<Category>lake</Category>" in (tmp_path / "as.vrt").read_text()
    _, _, shapes, (_, values, _) = read(tmp_path / "maps/a.gpkg")
    pairs = zip(shapely.from_wkb(shapes), values, strict=True)
    burnt = rasterio.features.rasterize(pairs, (576, 48), 9, transform=UTM["transform"])
    np.testing.assert_array_equal(burnt, mapped(tmp_path))
    assert Image.open(tmp_path / "maps/a.quicklook.png").width > 1000


def test_band_order_never_changes_a_map(predict, scene, tmp_path):
    (image, names), order = scene, [3, 0, 5, 1, 4, 2]
    shuffled = tuple(names[index].lower() for index in order)
    write_raster(tmp_path / "a.tif", image, names)
    write_raster(tmp_path / "named.tif", image[order], shuffled)
    write_raster(tmp_path / "extra.tif", image[[0, *order]], ("B1", *shuffled))
    write_raster(tmp_path / "unnamed.tif", image[order])
    predict(*sorted(tmp_path.glob("*.tif")), "--bands", ", ".join(shuffled))
    write_raster(tmp_path / "stacked.tif", image[order[:2]])
    write_raster(tmp_path / "rest.tif", image[order[2:]])
    predict(
        tmp_path / "stacked.tif", tmp_path / "rest.tif", "--stack", "--bands", ",".join(shuffled)
    )
    assert set(mapped(tmp_path).flat) == {0, 1}
    for name in ("named", "extra", "unnamed", "stacked"):
        np.testing.assert_array_equal(mapped(tmp_path, name), mapped(tmp_path))


@pytest.mark.parametrize(
    ("bands", "named", "option", "message"),
    [
        (6, False, None, "as in --bands B2,B3,B4,B8,B11,B12"),
        (5, True, None, "has 5 bands (B2, B3, B4, B8, B11), and the model takes 6"),
        (5, False, "B2,B3,B4,B8,B11,B12", "has 5 bands, but --bands names 6"),
        (6, False, "B2,B3,B4,B8,B11,B11", "must name B11, B12 once"),
    ],
)
def test_bands_are_never_guessed(predict, scene, tmp_path, bands, named, option, message):
    write_raster(tmp_path / "a.tif", scene[0][:bands], scene[1][:bands] * named)
    assert message in predict(tmp_path / "a.tif", *["--bands", option] * bool(option), status=2).err
    assert not list(tmp_path.glob("maps/*"))


def test_given_names_replace_another_sensors_numbers(model, scene, tmp_path):
    record = json.loads((model / "model.json").read_text())
    words = ["blue", "green", "red", "nir", "swir1", "swir2"]
    rewrite_record(model / "model.json", record | {"bands": words})
    write_raster(
        tmp_path / "a.tif",
        scene[0][[0, 1, 2, 3, 4, 5, 0]],
        ("B1", "B2", "B3", "B4", "B8", "B11", "B12"),
    )
    loaded = cryobench.load_model(model)
    found = loaded.predict(tmp_path / "a.tif", np.array([*words, "pan"]))
    np.testing.assert_array_equal(found, loaded.predict(scene[0], scene[1]))
    assert "red from B4" in loaded.write_map(tmp_path / "a.tif", tmp_path / "maps").warnings[0]


def test_only_an_unedited_map_of_the_same_file_is_replaced(predict, scene, tmp_path):
    for year in ("2019", "2020"):
        write_raster(tmp_path / year / "a!b.tif", *scene, **UTM)
    first, vectors = tmp_path / "2019/a!b.tif", tmp_path / "maps/a!b.gpkg"
    expected = predict(first, "--polygons").out
    (tmp_path / "maps/a!b.tif.ovr").touch()
    predict(first)
    assert predict(first, "--polygons", "--pixel-size", "25").out == expected
    assert not (tmp_path / "maps/a!b.tif.ovr").exists()
    assert "the map of another file" in predict(tmp_path / "2020/a!b.tif", status=2).err
    vectors.write_bytes(vectors.read_bytes() + b"edited")
    assert "was edited" in predict(first, "--polygons", status=2).err
    assert vectors.read_bytes().endswith(b"edited")


def test_zeros_that_training_never_saw_draw_a_warning(predict, scene, tmp_path):
    scene[0][3, :12] = 0
    write_raster(tmp_path / "a.tif", *scene, nodata=0)
    assert "B8 is 0 in 25 % of the pixels" in predict(tmp_path / "a.tif").err


def test_nodata_is_on_exactly_the_inputs_pixels(predict, scene, tmp_path):
    image = np.tile(scene[0], (1, 6, 6))[:, :256, :256].astype(np.float32)
    image[4, 100, 7] = np.nan
    write_raster(tmp_path / "a.tif", image, scene[1])
    image[:, :40, 50:] = -9999
    write_raster(tmp_path / "tagged.tif", image, scene[1], nodata=-9999)
    write_raster(tmp_path / "untagged.tif", image, scene[1])
    files = sorted(tmp_path.glob("*.tif"))
    assert "give --nodata=-9999" in predict(*files, "--probabilities", status=1).err
    assert np.argwhere(mapped(tmp_path) == 255).tolist() == [[100, 7]]
    assert 0 in mapped(tmp_path)
    expected = ~(image > 0).all(axis=0)
    np.testing.assert_array_equal(mapped(tmp_path, "tagged") == 255, expected)
    with rasterio.open(tmp_path / "maps/tagged.probabilities.tif") as file:
        assert file.descriptions == ("land", "lake")
        np.testing.assert_allclose(file.read().sum(axis=0), np.where(expected, np.nan, 1), 1e-6)
    predict(files[-1], "--nodata=-9999")
    np.testing.assert_array_equal(mapped(tmp_path, "untagged"), mapped(tmp_path, "tagged"))


def test_a_scene_with_no_data_gives_an_empty_map(predict, scene, tmp_path):
    write_raster(tmp_path / "a.tif", scene[0] * 0, scene[1], nodata=0, **UTM)
    assert "no data" in predict(tmp_path / "a.tif", "--polygons", "--areas", "--quicklook").err
    assert (mapped(tmp_path) == 255).all()
    assert len(read(tmp_path / "maps/a.gpkg")[2]) == 0


@pytest.mark.parametrize(
    ("factor", "metres", "warnings"),
    [
        (1, 10, []),
        (4, 10, ["values are far", "of its pixels are unlike"]),
        (1, 10.9, []),
        (1, 30, ["size is 30 m, and the nearest in training was 10 m, so it is resampled"]),
    ],
)
def test_warnings(model, scene, tmp_path, factor, metres, warnings):
    place = UTM | {"transform": from_origin(5e5, 31e5, metres, metres)}
    write_raster(tmp_path / "a.tif", scene[0] * np.float32(factor), scene[1], **place)
    found = cryobench.load_model(model).write_map(tmp_path / "a.tif", tmp_path / "maps").warnings
    assert all(warning in text for warning, text in zip(warnings, found, strict=True))


def test_bad_files_are_reported_and_the_rest_are_mapped(predict, scene, tmp_path):
    for name in ("=a b.tif", "cut.tif", "other/=a b.tif", "mine.tif", "z.tif", "maps/mine.tif"):
        write_raster(tmp_path / name, *scene, **UTM)
    (tmp_path / "cut.tif").write_bytes((tmp_path / "cut.tif").read_bytes()[:9000])
    (tmp_path / "text.tif").write_text("<html>")
    before = (tmp_path / "maps/mine.tif").read_bytes()
    names = "=a b.tif", "cut.tif", "text.tif", "absent.tif", "other", "other/=a b.tif", "mine.tif"
    outcome = predict(*(tmp_path / name for name in (*names, "z.tif")), "--areas", status=1)
    assert all(
        str(tmp_path / name).replace("mine", "maps/mine") in outcome.err for name in names[1:]
    )
    assert "6 scenes of 8 could not be mapped" in outcome.err
    assert {path.name for path in tmp_path.glob("maps/*.tif")} == {"=a b.tif", "mine.tif", "z.tif"}
    assert not list(tmp_path.glob("maps/*.partial"))
    assert (tmp_path / "maps/mine.tif").read_bytes() == before
    predict(tmp_path / "=a b.tif", "--areas")
    assert [row["scene"] for row in areas(tmp_path)] == ["z", "z", "'=a b", "'=a b"]
    assert "would replace the image" in predict(tmp_path / "maps/z.tif", status=2).err


def test_front_lines_are_drawn_for_a_model_with_a_front(predict, model, scene, tmp_path):
    record = json.loads((model / "model.json").read_text())
    rewrite_record(
        model / "model.json", record | {"front": ["land", "lake", True], "pixel_metres": None}
    )
    write_raster(tmp_path / "a.tif", *scene)
    predict(tmp_path / "a.tif", "--polygons", "--pixel-size", "500")
    _, _, shapes, (_, values, km2) = read(tmp_path / "maps/a.gpkg", layer="polygons")
    assert km2.sum() == pytest.approx(48 * 48 / 4)
    lakes = shapely.union_all(shapely.from_wkb(shapes[values == 1]))
    lines = shapely.from_wkb(read(tmp_path / "maps/a.gpkg", layer="fronts")[2])
    assert len(lines)
    assert shapely.within(lines, lakes.boundary.buffer(1.01)).all()


def test_an_array_with_no_place_is_mapped_without_a_word_from_gdal(model, scene, capfd):
    assert cryobench.load_model(model).predict(*scene).shape == scene[0].shape[1:]
    assert "ERROR" not in capfd.readouterr().err


def test_a_scene_is_not_closed_under_the_thread_that_reads_ahead(model, tmp_path, monkeypatch):
    """GDAL would crash the process."""
    model = cryobench.load_model(model)
    bands = model.bands
    write_raster(tmp_path / "a.tif", np.ones((len(bands), 400, 40), "uint16"), bands, **UTM)
    real, began, reads = Scene.read, threading.Semaphore(0), []

    def slowly(scene, box):
        if threading.current_thread() is threading.main_thread():
            return real(scene, box)
        reads.append("began")
        began.release()
        time.sleep(0.1)
        found = real(scene, box)
        reads[-1] = "ended"
        return found

    def interrupted(*_):
        assert all(began.acquire(timeout=10) for _ in range(2))
        raise KeyboardInterrupt

    monkeypatch.setattr(Scene, "read", slowly)
    monkeypatch.setattr(Predictor, "_forward", interrupted)
    monkeypatch.setattr(model._predictor, "batch_size", 1)
    with pytest.raises(KeyboardInterrupt):
        model.predict(tmp_path / "a.tif", force=True)
    assert set(reads) == {"ended"}
