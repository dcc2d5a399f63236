"""Products and labelled arrays as a dataset's images, and Landsat's band numbers."""

import json
import shutil

import numpy as np
import pytest
import rasterio.shutil

from cryobench import stages
from cryobench.config import Settings
from cryobench.core.errors import CryobenchError
from cryobench.core.labels import NO_DATA
from cryobench.experiment.grid import cells, trainings
from cryobench.experiment.jobs import make_job
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.study import Study
from tests.fakes import arrays
from tests.fakes.products import (
    QA,
    archive,
    counts,
    lake_scene,
    landsat_id,
    write_band,
    write_item,
    write_landsat,
    write_safe,
)
from tests.support.folders import UserFolder, patched
from tests.support.servers import serving_ranges
from tests.support.studies import BACKBONE

SCENES = [lake_scene(seed, 32) for seed in range(8)]
PRODUCTS = {"images": "scenes/*", "bands": ["red", "green", "blue", "nir"]}
ORDER = [2, 1, 0, 3]


@pytest.fixture
def folder(tmp_path):
    return UserFolder(tmp_path)


def label(folder, name, seed, metres=30):
    write_band(folder.root / f"masks/{name}.tif", SCENES[seed][1], metres)
    return name


def landsats(folder, sensor="LE07", seeds=range(3), **options):
    names = [label(folder, landsat_id(sensor, options.get("level", 2), 40 + n), n) for n in seeds]
    options.pop("level", None)
    for name, seed in zip(names, seeds, strict=True):
        write_landsat(folder.root / "scenes", name, SCENES[seed][0], **options)
    return names


def assert_are_the_scenes(pixels, names):
    assert pixels.keys() == set(names)
    for name, (reflectance, lake) in zip(names, SCENES, strict=False):
        np.testing.assert_allclose(pixels[name].image, reflectance[ORDER] * 1e4, atol=0.51)
        np.testing.assert_array_equal(pixels[name].labels, lake)


def test_one_pattern_takes_every_kind_of_product(folder):
    scenes, names = folder.root / "scenes", landsats(folder, seeds=range(2))
    for seed, level, place in ((2, 1, scenes / "any name"), (3, 2, folder.root / "loose")):
        names.append(label(folder, landsat_id("LC08", level, 40 + seed), seed))
        write_landsat(place, names[-1], SCENES[seed][0])
    archive(place, scenes / "download.tar")
    safe = write_safe(folder.root, SCENES[4][0])
    archive(safe, scenes / f"{safe.name}.zip")
    write_item(scenes, "item", SCENES[5][0])
    arrays.save(arrays.dataset(SCENES[6][0] * 1e4), scenes / "cube.zarr")
    names += [
        label(folder, safe.stem, 4, 10),
        label(folder, "item", 5, 10),
        label(folder, "cube", 6),
    ]

    assert_are_the_scenes(folder.pixels(**PRODUCTS), names)
    manifest = folder.manifest(**PRODUCTS)
    assert manifest.origin.sensors == ("Landsat 7", "Landsat 8", "Sentinel-2")
    assert manifest.band_labels[0] == "red (B04 or B4 or SR_B3 or SR_B4)"


@pytest.mark.parametrize("images", ["scenes/*_MTL.txt", "scenes/*.TIF"])
def test_loose_files_are_grouped(folder, images):
    names = landsats(folder)
    assert_are_the_scenes(folder.pixels(**PRODUCTS | {"images": images}), names)
    numbered = {"images": images, "bands": ["SR_B3", "B2", "b01", "B4"]}
    assert_are_the_scenes(folder.pixels(**numbered), names)
    assert not [f for f in folder.manifest(**numbered).findings if f.code == "files"]


def test_items_over_http(folder):
    names = [label(folder, name, seed, 10) for seed, name in enumerate("abc")]
    items = [write_item(folder.root / "far", n, SCENES[s][0]) for s, n in enumerate(names)]
    page = {"type": "FeatureCollection", "features": [json.loads(i.read_text()) for i in items]}
    (folder.root / "far/search").write_text(json.dumps(page))
    with serving_ranges(folder.root / "far") as host:
        for images in (f"{host}/search?bbox=1", [f"{host}/{name}.json" for name in names]):
            assert_are_the_scenes(folder.pixels(**PRODUCTS | {"images": images}), names)


@pytest.mark.parametrize(
    ("settings", "rows"),
    [
        ({}, [0, 1]),
        ({"clouds": ["shadow"]}, [1]),
        ({"clouds": "none"}, []),
        ({"clouds": False}, []),
        ({"cloud_masks": "own/{stem}.tif"}, [5]),
        ({"cloud_masks": "own/{stem}.tif", "clouds": "cloud"}, [0, 5]),
    ],
)
def test_cloud_is_not_trained_on(folder, settings, rows):
    qa, own = np.full((32, 32), QA["clear"]), np.zeros((32, 32), np.uint8)
    qa[0], qa[1], own[5] = QA["cloud"], QA["shadow"], 1
    for name in landsats(folder, qa=qa):
        write_band(folder.root / f"own/{name}.tif", own)
    for pixels in folder.pixels(**PRODUCTS, **settings).values():
        assert np.flatnonzero((pixels.labels == NO_DATA).any(axis=1)).tolist() == rows


def test_a_scene_with_nothing_clear_or_no_flags_is_named(folder):
    landsats(folder)
    [cloudy], [bare] = landsats(folder, seeds=[3], qa="cloud"), landsats(folder, seeds=[4], qa=None)
    found = "\n".join(map(str, folder.manifest(**PRODUCTS).findings))
    assert f"{cloudy} has no clear pixel" in found
    assert f"such as {bare}: it has no QA_PIXEL" in found


def test_a_product_takes_further_bands_from_other_files(folder):
    for name in landsats(folder):
        write_band(folder.root / f"dem/{name}.tif", np.full((16, 16), 5000, np.int16), 60)
    found = folder.pixels(images=["scenes/*", "dem/{stem}.tif"], bands=["nir", "dem"])[name]
    np.testing.assert_allclose(
        found.image, [SCENES[2][0][3] * 1e4, np.full((32, 32), 5000)], atol=1
    )


@pytest.mark.parametrize(
    ("other", "settings", "message"),
    [
        ({"sensor": "LC08"}, {"bands": ["B3", "B4"]}, "are other bands in"),
        ({"level": 1, "mtl": None}, {}, "is in digital numbers"),
        ({"bands": ["red", "blue"]}, {}, "lacks green, nir"),
        ({}, {"scale": 1e-4}, "Remove `scale`"),
    ],
)
def test_products_that_do_not_go_together_are_refused(folder, other, settings, message):
    landsats(folder)
    landsats(folder, seeds=[3], **other)
    with pytest.raises(CryobenchError, match=message):
        folder.manifest(**PRODUCTS | settings)


def study_of(folder, **declaration):
    settings = {
        "grid": {"datasets": ["own"], "encoders": ["unet", BACKBONE, "dofa", "wide"]},
        "encoders": {"wide": {"base": BACKBONE, "bands": "all"}},
        "datasets": {
            "own": {"masks": "masks/{stem}.tif", "classes": {"a": 0, "b": 1}} | declaration
        },
    }
    return Study.from_settings(Settings.model_validate(settings), folder.root)


def keys(study):
    patched(study)
    ledger = Ledger(study)
    found = trainings(study, cells(study))
    return {t.encoder: make_job(ledger.study, t, ledger.data("own"), None).key for t in found}


BY_BAND = {"images": "scenes/*_SR_{band}.TIF", "bands": ["B1", "B2", "B3", "B4"]}


def test_landsats_numbers_reach_the_right_channels_with_or_without_the_files(folder):
    landsats(folder)
    study = study_of(folder, **BY_BAND)
    assert "B1 is blue, B2 is green, B3 is red, B4 is nir" in str(patched(study).findings[0])
    shutil.rmtree(folder.root / "scenes")
    for known in (study, Ledger(study_of(folder, **BY_BAND)).study):
        setups = {encoder: setup for (_, encoder), setup in known.setups.items()}
        assert [c.index for c in setups[BACKBONE].channels] == [2, 1, 0]
        assert setups[BACKBONE].seen == "red (B3), green (B2), blue (B1)"
        assert [c.wavelength for c in setups["dofa"].channels] == [0.49, 0.56, 0.665, 0.832]
        assert [c.name for c in setups["wide"].channels] == ["blue", "green", "red", "nir"]


@pytest.mark.parametrize(
    ("sensor", "bands", "moved"),
    [
        ("LE07", ["B1", "B2", "B3", "B4"], {BACKBONE, "dofa", "wide"}),
        ("LC08", ["B2", "B3", "B4", "B5"], {"dofa", "wide"}),
        ("LC08", ["B4", "B3", "B2"], set()),
    ],
)
def test_only_what_got_the_wrong_bands_trains_again(folder, monkeypatch, sensor, bands, moved):
    landsats(folder, sensor)
    now = keys(study_of(folder, **BY_BAND | {"bands": bands}))
    monkeypatch.setattr("cryobench.geo.sensors.SENSORS", [])
    before = keys(study_of(folder, **BY_BAND | {"bands": bands}))
    assert {encoder for encoder in now if now[encoder] != before[encoder]} == moved


def test_band_files_named_one_by_one_keep_their_values(folder):
    names = landsats(folder)
    images = [f"scenes/{{stem}}_SR_B{n}.TIF" for n in (3, 2, 1)]
    for bands in (["red", "green", "blue"], ["B4", "B3", "B2"]):
        study = study_of(folder, images=images, bands=bands)
        assert [c.index for c in study.setups["own", BACKBONE].channels] == [0, 1, 2]
        found = folder.pixels(images=images, bands=bands)[names[0]].image
        np.testing.assert_array_equal(found, counts((SCENES[0][0][[2, 1, 0]] + 0.2) / 2.75e-5))


@pytest.mark.parametrize(
    ("own", "bands", "is_corrected"),
    [
        ("B1 B2 B3 B4 B5 B7", "red green blue nir", True),
        ("SR_B1 SR_B2 SR_B3 SR_B4 SR_B5 SR_B7", "B3 B2 B1 B4", True),
        ("B2 B3 B4 B8 B11 B12", "B4 B3 B2 nir", False),
        ("blue green red nir swir1 swir2", "B4 B3 B2 nir", False),
        ("blue green red nir swir1 swir2", "SR_B3 SR_B2 SR_B1 SR_B4", True),
    ],
)
def test_a_stack_named_after_landsat_is_picked_from_rightly(folder, own, bands, is_corrected):
    names = [label(folder, f"LE07_14004{seed}_20001030", seed) for seed in range(3)]
    for name, (reflectance, _) in zip(names, SCENES, strict=False):
        write_band(folder.root / f"images/{name}.tif", counts(reflectance * 1e4), names=own.split())
    assert_are_the_scenes(folder.pixels(bands=bands.split()), names)
    study = study_of(folder, images="images/*.tif", bands=bands.split())
    assert [c.index for c in study.setups["own", BACKBONE].channels] == [0, 1, 2]
    assert any("named after Landsat 7" in str(f) for f in patched(study).findings) == is_corrected


@pytest.mark.parametrize("bands", ["SR_B3 SR_B2 SR_B1 SR_B4", "B4 B3 B2 B8", "B4 B3 B2 nir"])
def test_numbers_pick_the_right_variables_of_an_array_named_after_landsat(folder, bands):
    names = [label(folder, f"LE07_14004{seed}_20001030", seed) for seed in range(3)]
    for name, (reflectance, _) in zip(names, SCENES, strict=False):
        arrays.save(arrays.dataset(reflectance * 1e4), folder.root / f"scenes/{name}.nc")
    assert_are_the_scenes(folder.pixels(images="scenes/*", bands=bands.split()), names)


def test_an_array_that_has_every_band_of_landsats_numbers_gives_those(folder):
    names = [label(folder, f"LE07_14004{seed}_20001030", seed) for seed in range(3)]
    for name, (reflectance, _) in zip(names, SCENES, strict=False):
        arrays.save(arrays.dataset(reflectance * 1e4), folder.root / f"scenes/{name}.nc")
    found = folder.pixels(images="scenes/*", bands=["B4"])[names[0]].image
    np.testing.assert_allclose(found, SCENES[0][0][[3]] * 1e4, atol=0.51)
    assert folder.manifest(images="scenes/*", bands=["B4"]).meanings == ("nir",)


@pytest.mark.parametrize(
    ("files", "bands"),
    [
        ({"B2": "B2", "B3": "B3", "B4": "B4", "B8": "B8"}, "B2 B3 B4 B8"),
        ({"multi": "B1 B2 B3 B4", "pan": "B8"}, "B1 B2 B3 B4 B8"),
        ({"multi": "B2 B3 B4", "height": "b1"}, "B2 B3 B4 dem"),
    ],
)
def test_a_landsat_scene_in_several_files_is_read_in_its_declared_order(folder, files, bands):
    for seed in range(3):
        name, values = label(folder, f"LE07_14004{seed}_20001030", seed), iter(range(1, 9))
        for ending, own in files.items():
            planes = np.stack([np.full((32, 32), next(values), np.uint16) for _ in own.split()])
            write_band(folder.root / f"scenes/{name}_{ending}.tif", planes, names=own.split())
    images = [f"scenes/{{stem}}_{ending}.tif" for ending in files]
    image = folder.pixels(images=images, bands=bands.split())[name].image
    assert image[:, 0, 0].tolist() == list(range(1, len(bands.split()) + 1))


PACKED = {"dtype": "int16", "scale_factor": 0.25, "add_offset": 2000.0, "_FillValue": -32768}
LAYOUTS = {
    "variables": lambda data: data,
    "south up": lambda data: data.isel(y=slice(None, None, -1)),
    "transposed": lambda data: data.transpose("x", "y"),
    "kilometres": lambda data: data.assign_coords(
        {axis: (axis, data[axis].values / 1000, {"units": "km"}) for axis in "xy"}
    ),
    "band dimension": lambda data: arrays.with_band_dimension(data).to_dataset(),
    "anonymous": lambda data: data.drop_vars(["swir1", "swir2"]).rename(
        red="Band1", green="Band2", blue="Band3", nir="Band4"
    ),
}


@pytest.mark.parametrize(
    ("layout", "ending", "options"),
    [
        *((layout, "nc", {}) for layout in LAYOUTS),
        ("variables", "nc", {"engine": "scipy"}),
        ("anonymous", "zarr", {"zarr_format": 2}),
        ("band dimension", "zarr", {"zarr_format": 2}),
        ("south up", "zarr", {}),
    ],
)
def test_arrays_give_their_values_fill_and_place(folder, capfd, layout, ending, options):
    for seed in range(3):
        values = SCENES[seed][0] * 1e4
        values[3, 2, 5] = np.nan
        data = LAYOUTS[layout](arrays.dataset(values))
        encoding = {name: PACKED for name in data.data_vars if name != "crs"}
        name = label(folder, f"s{seed}", seed)
        arrays.save(data, folder.root / f"scenes/{name}.{ending}", encoding=encoding, **options)
    pixels = folder.pixels(**PRODUCTS)["s2"]
    assert np.argwhere(pixels.labels == NO_DATA).tolist() == [[2, 5]]
    np.testing.assert_allclose(pixels.image[:, 3:], values[ORDER, 3:], atol=0.13)
    place = folder.manifest(**PRODUCTS).sources[0].place
    assert (place.crs, place.transform) == ("EPSG:32645", pytest.approx((30, 0, 5e5, 0, -30, 31e5)))
    assert capfd.readouterr().err == ""


def test_each_time_step_is_a_scene(folder):
    days = ["2020-07-01", "2020-08-01", "2020-09-01"]
    cube = arrays.through_time([arrays.dataset(r * 1e4) for r, _ in SCENES[:3]], days)
    arrays.save(cube, folder.root / "scenes/lake.nc")
    names = [label(folder, f"lake_{day}", seed) for seed, day in enumerate(days)]
    assert_are_the_scenes(folder.pixels(**PRODUCTS), names)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.drop_vars(["swir1", "swir2"]).rename(red="a"), "the variables blue, green, a"),
        (lambda d: d.assign_coords(x=d.x + (d.x > 500_100) * 20), "x coordinates are not evenly"),
        (lambda d: d.expand_dims(depth=2, run=2), "varies along depth and run"),
        (None, "cannot be read as NetCDF"),
    ],
)
def test_an_unclear_array_is_refused(folder, capfd, change, message):
    path = folder.root / f"scenes/{label(folder, 'a', 0)}.nc"
    arrays.save((change or LAYOUTS["variables"])(arrays.dataset(SCENES[0][0])), path)
    if change is None:
        path.write_bytes(path.read_bytes()[:9000])
    with pytest.raises(CryobenchError, match=f"a.nc.*{message}"):
        stages.ingest(folder.study(**PRODUCTS))
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("driver", "ending", "place"),
    [
        ("netCDF", "nc", {}),
        ("netCDF", "nc", {"crs": None, "transform": None}),
        ("Zarr", "zarr", {}),
    ],
)
@pytest.mark.filterwarnings("ignore:Object at")
def test_what_gdal_wrote_is_read_as_gdal_reads_it(folder, capfd, place, driver, ending):
    for seed, (reflectance, _) in enumerate(SCENES[:3]):
        plain = write_band(
            folder.root / f"images/s{seed}.tif", counts(reflectance[2] * 1e4), **place
        )
        (folder.root / "scenes").mkdir(exist_ok=True)
        rasterio.shutil.copy(plain, folder.root / f"scenes/s{seed}.{ending}", driver=driver)
        label(folder, f"s{seed}", seed)
    capfd.readouterr()
    found, expected = folder.manifest(images="scenes/*"), folder.manifest()
    assert found.version == expected.version
    assert found.sources[0].place == expected.sources[0].place
    assert capfd.readouterr().err == ""


def test_a_mask_in_netcdf_lies_as_its_image_does(folder):
    for seed, (reflectance, lake) in enumerate(SCENES[:3]):
        for kind, data in (
            ("scenes", arrays.dataset(reflectance * 1e4)),
            ("masks", arrays.dataset(lake[None], ["lake"])),
        ):
            arrays.save(data.drop_vars(["x", "y", "crs"]), folder.root / f"{kind}/s{seed}.nc")
    assert_are_the_scenes(folder.pixels(**PRODUCTS, masks="masks/{stem}.nc"), ["s0", "s1", "s2"])
