"""GeoDataFrames and xarray objects give what their files give, and results are DataFrames."""

import json
import subprocess
import sys
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import rasterio.features
import rioxarray
import shapely
import xarray as xr

import cryobench
from cryobench import CryobenchError
from cryobench.core.tiling import Box
from cryobench.datasets.objects import with_files
from cryobench.datasets.synthetic import write_raster
from tests.support.folders import study_of
from tests.support.manual import blocks
from tests.support.maps import CRS, GRID, PLACE, block, write_classes
from tests.support.studies import LAKES

LAKE = np.zeros((40, 50), np.uint8)
LAKE[5:15, 10:30] = 1
CLASSES = {"land": 0, "lake": 1}


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def on_grid(values, **attrs):
    x, _ = GRID @ (np.arange(values.shape[-1]) + 0.5, 0)
    _, y = GRID @ (0, np.arange(values.shape[-2]) + 0.5)
    dims = ("time", "band", "y", "x")[-values.ndim :]
    return xr.DataArray(values, {"y": y, "x": x}, dims, attrs=attrs).rio.write_crs(CRS)


def frame(*shapes, **columns):
    return gpd.GeoDataFrame(columns, geometry=list(shapes), crs=CRS)


def test_dir_lists_the_public_names_and_no_library_is_loaded_for_it():
    script = (
        "import sys, cryobench; assert set(dir(cryobench)) == set(cryobench.__all__)\n"
        "assert not {'torch', 'pandas', 'xarray'} & set(sys.modules)\n"
        "cryobench.assess, cryobench.sample, cryobench.run, cryobench.series\n"
        "assert not {'geopandas', 'pandas', 'onnx'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


TWO = frame(block(0, 0, 10, 20), block(10, 0, 40, 50), glacier=["a<b>", "c"], size=[1, 2])


@pytest.mark.parametrize(
    ("zones", "field", "names"),
    [
        (TWO, "glacier", ["a<b>", "c"]),
        (TWO.to_crs(3031), "glacier", ["a<b>", "c"]),
        (TWO.dissolve("glacier"), "glacier", ["a<b>", "c"]),
        (TWO.set_index("glacier", drop=False), "glacier", ["a<b>", "c"]),
        (TWO.set_axis(["p", "q"]), None, ["p", "q"]),
        (TWO.set_axis(["p", "q"]).assign(Name=["r", "s"]), None, ["r", "s"]),
        (TWO.reset_index().assign(name=["r", "s"]), None, ["r", "s"]),
        (TWO.set_axis([0, 70]).geometry, None, ["feature 0", "feature 70"]),
        (TWO.set_axis([70, 0]).geometry, None, ["feature 0", "feature 1"]),
        (TWO.set_axis([3, 3]).geometry, None, ["feature 0", "feature 1"]),
        (TWO.astype({"glacier": "category", "size": "Int64"}), "size", ["1", "2"]),
        (
            TWO.assign(
                fid=[4, 4], centre=TWO.centroid, tags=[[1], {}], at=pd.Timestamp(0, tz="UTC")
            ).rename_geometry("outline"),
            "glacier",
            ["a<b>", "c"],
        ),
    ],
)
def test_zones(zones, field, names, tmp_path):
    before = zones.copy()
    truth = frame(block(5, 10, 15, 40))
    found = cryobench.assess(
        write_classes(tmp_path / "m.tif", LAKE), truth, zones=zones, zone_field=field
    )
    lakes = found.to_pandas("zones").query("`class` == 'lake'").set_index("zone").loc[names]
    assert list(lakes.mapped_km2) == pytest.approx([0.5, 1], rel=1e-4)
    assert list(lakes.area_km2) == pytest.approx([0.5, 1.5], rel=1e-4)
    assert zones.equals(before)
    assert "<b>" not in found._repr_html_()


def test_what_cannot_be_zones_is_named():
    assert cryobench.read_zones(TWO, "glacier", where="size > 1").names == ["c"]
    for given, problem in (
        (pd.DataFrame(TWO), "and not a DataFrame"),
        (block(0, 0, 1, 1), "and not a Polygon"),
        (gpd.GeoDataFrame({"a": [1]}), "has no geometry"),
        (TWO.assign(SIZE=1), "cannot be saved"),
        (TWO.iloc[:0], "^the GeoDataFrame of zones holds no polygon"),
        (TWO.set_geometry(TWO.centroid), "holds lines or points"),
    ):
        with pytest.raises(CryobenchError, match=problem):
            cryobench.read_zones(given)


@pytest.mark.parametrize(
    "change",
    [
        lambda array: array,
        lambda array: array.sortby("y").transpose(),
        lambda array: array.where(array != 255),
        lambda array: array.astype("int64").expand_dims(time=[np.datetime64("2020-01-01")]),
    ],
)
def test_an_array_is_sampled_and_assessed_as_its_file_is(change, tmp_path):
    values = np.where(np.arange(50) < 45, LAKE, 255)
    file = write_classes(tmp_path / "m.tif", values, ("dry land", "lake"), WARNINGS="it is hazy")
    array = change(rioxarray.open_rasterio(file).squeeze("band"))
    points, of_file = (
        gpd.read_file(cryobench.sample(own, 80, f"{n}.gpkg")) for n, own in enumerate((array, file))
    )
    assert points.geom_equals(of_file.geometry).all()

    truth = frame(block(5, 10, 15, 40))
    points["reference"] = np.where(points.within(truth.geometry[0]), "lake", "dry land")
    truth.to_file("truth.gpkg")
    expected = cryobench.assess(file, "1.gpkg", reference="truth.gpkg")
    as_raster = on_grid(rasterio.features.rasterize(truth.geometry, LAKE.shape, transform=GRID))
    for found in (
        cryobench.assess(array, points.to_crs(4326)),
        cryobench.assess(file, "0.gpkg", reference=cryobench.Reference(truth, inside="lake")),
        cryobench.assess(array, "1.gpkg", reference=as_raster),
    ):
        assert found.classes == expected.classes
        assert "it is hazy" in found._repr_html_()
    with pytest.raises(CryobenchError, match="drawn from another map"):
        cryobench.assess(array.roll(x=1), points)


def test_an_array_that_is_no_map_is_refused():
    with pytest.raises(CryobenchError, match=r"^the array of the map is not a map of classes"):
        cryobench.sample(on_grid(LAKE), 80, "p.gpkg")
    with pytest.raises(CryobenchError, match="2 time steps"):
        cryobench.sample(on_grid(np.stack([[LAKE]] * 2)), 80, "p.gpkg", classes=CLASSES)
    assert (
        len(gpd.read_file(cryobench.sample(on_grid(LAKE > 0), 80, "p.gpkg", classes=CLASSES))) == 80
    )


def test_a_frame_with_no_coordinate_system_is_told_what_a_frame_needs():
    truth = frame(block(5, 10, 15, 40)).set_crs(None, allow_override=True)
    with pytest.raises(CryobenchError, match=r"^the GeoDataFrame of points has no .*set_crs$"):
        cryobench.assess(on_grid(LAKE), truth, classes=CLASSES)


def test_a_new_kernel_may_replace_the_assessment_of_the_same_objects(tmp_path):
    from cryobench.geo.objects import _scratch

    array = on_grid(LAKE, CLASS_0="land", CLASS_1="lake")
    for _ in range(2):
        _scratch.cache_clear()
        found = cryobench.assess(array, frame(block(5, 10, 15, 40)), "out")
    pd.testing.assert_frame_equal(
        found.to_pandas().select_dtypes("number"),
        pd.read_csv("out/assessment.csv")[found.to_pandas().select_dtypes("number").columns],
        check_dtype=False,
        atol=1e-4,
    )
    with pytest.raises(CryobenchError, match="another reference"):
        cryobench.assess(array, frame(block(5, 10, 15, 41)), "out")


IMAGES = np.random.default_rng(0).integers(1, 900, (3, 2, 40, 50), "int16")
DAYS = pd.to_datetime(["2020-07-01", "2021-07-01", "2022-07-01"])
MASKS = np.stack([np.roll(LAKE, 3 * n, 0) for n in range(3)])


def read(tmp_path, **block):
    """Each scene's name, date, pixels and labels, as training would get them."""
    block = {"bands": ["red", "nir"], "classes": CLASSES} | block
    settings = with_files({"datasets": {"own": block}})
    listing = study_of(tmp_path, "own", settings["datasets"]["own"]).datasets["own"].find(tmp_path)
    assert not listing.problems
    found = {}
    for sample in listing.samples:
        with sample.open() as pair:
            found[sample.name] = sample.date, *pair.read(Box(0, 0, *pair.shape))
    return found


def cube():
    return on_grid(IMAGES, crs=rasterio.crs.CRS.from_string(CRS), spec=object()).assign_coords(
        time=DAYS
    )


def outlines(n):
    return frame(block(5 + 3 * n, 10, 15 + 3 * n, 30))


@pytest.mark.parametrize(
    "given",
    [
        lambda: (cube(), on_grid(MASKS[:, None]).assign_coords(time=DAYS)),
        lambda: (
            cube()
            .assign_coords(band=["red", "nir"])
            .to_dataset("band")[["nir", "red"]]
            .assign(qa=cube()[:, 0].drop_vars("band", errors="ignore"))
            .sortby("y"),
            on_grid(MASKS[:, None]).assign_coords(time=DAYS),
        ),
        lambda: (
            dict(zip("abc", cube(), strict=True)),
            {k: outlines(n) for n, k in enumerate("abc")},
        ),
        lambda: (dict(enumerate(cube())), {n: on_grid(MASKS[n]) for n in (2, 0, 1)}),
    ],
)
def test_each_scene_gets_its_own_labels(given, tmp_path):
    images, masks = given()
    dates, pixels, labels, gaps = zip(
        *read(tmp_path, images=images, masks=masks).values(), strict=True
    )
    assert list(dates) == list(DAYS.date)
    np.testing.assert_array_equal(pixels, IMAGES)
    np.testing.assert_array_equal(labels, MASKS)
    assert not np.any(gaps)


def test_scales_gaps_layers_and_corrections(tmp_path):
    values, heights = IMAGES[0].copy(), np.float32(IMAGES[1, 0])
    values[1, 30, 40] = -1
    image = on_grid(values, _FillValue=-1, scale_factor=0.5)
    fixes = frame(block(0, 0, 2, 2), **{"class": ["lake"]})
    later = frame(block(0, 0, 1, 2), **{"class": ["land"]})
    found = read(
        tmp_path,
        **{"images": [image, image], "masks": [outlines(0), fixes, later]},
        **{"layers": {"elevation": on_grid(heights)}, "labelled": frame(block(0, 0, 20, 50))},
    )
    assert list(found) == ["array_0", "array_1"]
    _, pixels, labels, gaps = found["array_1"]
    assert np.argwhere(gaps).tolist() == [[30, 40]]
    np.testing.assert_array_equal(pixels[:, :30], np.stack([*values / 2, heights])[:, :30])
    assert ((labels == 1).sum(), (labels == 0).sum()) == (202, 798)


def test_what_could_be_misread_is_refused(tmp_path):
    first, second, _ = cube()
    decoded = first.astype(float)
    decoded.encoding["scale_factor"] = 0.1
    for given, problem in (
        ({"images": [first, second], "masks": [outlines(0), outlines(1)]}, "dicts with the same"),
        ({"images": first.sortby("y"), "masks": xr.DataArray(LAKE)}, "could lie either way"),
        ({"images": first.assign_coords(band=["p", "q"]).to_dataset("band")}, "have no order"),
        ({"images": decoded, "scale": 0.1}, "has been scaled by xarray"),
        ({"images": {"../a": first}}, "cannot name a scene"),
        ({"images": [first, "b.tif"]}, "paths or else xarray"),
        ({"images": first, "masks": {"a": outlines(0), "b": on_grid(LAKE)}}, "one kind in each"),
    ):
        with pytest.raises(CryobenchError, match=problem):
            read(tmp_path, **{"masks": outlines(0)} | given)


def test_objects_are_the_same_study_as_their_files(study, monkeypatch):
    monkeypatch.chdir(study.folder)
    settings = json.loads(study.params.read_text())
    settings["grid"]["encoders"] = ["threshold"]
    paths = {key: LAKES[key].replace("{split}", "train") for key in ("images", "masks")}
    expected = cryobench.run(settings | {"datasets": {"lakes": LAKES | paths}})
    trained = study.stored("training")

    objects = {
        key: {
            path.stem: rioxarray.open_rasterio(path) for path in study.data.glob(f"train/{key}/*")
        }
        for key in paths
    }
    settings["datasets"] = {"lakes": LAKES | objects}
    results = cryobench.run(settings)
    assert study.stored("training") == trained
    assert list(results.to_pandas().miou) == [expected.cells[0]["miou"]]
    assert list(results.to_pandas()) == list(pd.read_csv("runs/report/results.csv"))
    assert f"{expected.cells[0]['miou']:.1f}"[:-1] in results._repr_html_()
    assert "The report has more cautions" in results._repr_html_()
    # A threshold is neither frozen nor fine-tuned, so the page has no column or gloss for that.
    page = Path("runs/report/index.html").read_text()
    assert "protocol" not in page.partition('id="lakes-models"')[2].partition("</table>")[0]
    assert "fine-tuned" not in page.partition("</header>")[0]
    assert "protocol" in pd.read_csv("runs/report/tables/lakes-models.csv")
    assert cryobench.read_results(settings).cells == results.cells
    assert len(list(study.folder.glob(".cryobench/objects/*"))) == 2
    with pytest.raises(CryobenchError, match="Did you mean 'cells'"):
        results.to_pandas("cell")

    model = cryobench.load_model(cryobench.export(settings, "lakes", "model"))
    assert "or set split.folds." in Path("model/README.md").read_text()
    scene = objects["images"][min(objects["images"])]
    truth, zones = (
        objects["masks"][min(objects["masks"])],
        gpd.GeoSeries([shapely.box(*scene.rio.bounds())], crs=scene.rio.crs),
    )
    made = model.write_map(scene, "maps", zones=zones, area=zones, areas=True)
    for table in ("areas", "zones"):
        ours, written = made.to_pandas(table), pd.read_csv(f"maps/{table}.csv")
        assert list(ours) == list(written)
        assert list(ours.area_km2) == pytest.approx(list(written.area_km2), rel=1e-3)
    assert "of the scene was observed" in made._repr_html_()
    of_array = cryobench.assess(model.predict(scene), truth, "assessed")
    of_file = cryobench.assess(made, truth)
    methods = Path("assessed/assessment.methods.md").read_text()
    assert methods.startswith("The map was analysed")
    assert "The model was Band Threshold. The map was compared with a reference at" in methods
    assert repr(model).startswith("<Model Band Threshold for lakes: ")
    assert of_array.classes == of_file.classes
    assert of_array.trained_on is not None


@pytest.mark.training
def test_the_manuals_notebook():
    shapes = [
        block(top, left, top + 25, left + 30) for top in (5, 70, 130) for left in (9, 70, 120)
    ]
    is_ice = rasterio.features.rasterize(shapes, (160, 160), transform=GRID)
    image = np.random.default_rng(0).integers(1, 50, (4, 160, 160), "uint8") + 100 * is_ice
    write_raster(Path("scene.tif"), np.uint8(image), **PLACE)
    frame(*shapes).to_file("outlines.gpkg")
    frame(block(0, 0, 60, 160), name=["north"]).to_file("zones.gpkg")
    exec(blocks("docs/notebooks.md", "python")[0], names := {})
    assert names["scores"].miou[0] > 99
    areas = names["areas"].set_index("class").mapped_km2
    assert areas["glacier"] == pytest.approx(3 * 25 * 30 / 100, rel=0.01)


def test_a_series_takes_frames_and_gives_frames(tmp_path):
    for year in range(5):
        ice = np.tile(np.arange(50) >= 30 - 2 * year, (40, 1))
        write_classes(tmp_path / f"maps/{2020 + year}-08-01.tif", ice, ("glacier", "ocean"))
    line = frame(shapely.LineString([GRID @ (0, 20.5), GRID @ (50, 20.5)]))
    found = cryobench.series(
        "maps", zones=TWO, zone_field="glacier", centre_line=line, front=["glacier", "ocean"]
    )
    assert list(found.to_pandas("fronts").position_m.diff()[1:]) == pytest.approx(
        [-200] * 4, rel=1e-3
    )
    rates = found.to_pandas().set_index(["zone", "class"]).rate
    assert rates["c", "glacier"] == pytest.approx(-0.6, rel=1e-2)
    assert len(found.to_pandas("areas")) == len(pd.read_csv("maps/series.csv"))
    assert "a&lt;b&gt;" in found._repr_html_()
    assert "area bias was not measured" in found._repr_html_()
