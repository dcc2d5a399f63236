"""Products give the reflectances that they were made from, in every packaging."""

import json
import re
import shutil
from datetime import date

import numpy as np
import pytest
import rasterio
import shapely

from cryobench.core.bands import DEFAULT_FLAGS
from cryobench.core.errors import DataError
from cryobench.core.tiling import Box
from cryobench.geo.ground import Footprint
from cryobench.geo.products import open_product
from cryobench.geo.sensors import acquisition_in, sensor_of
from cryobench.geo.sources import Unreadable, find_sources
from tests.fakes.products import (
    COMMON,
    CORNER,
    QA,
    archive,
    lake_scene,
    landsat_id,
    write_band,
    write_item,
    write_landsat,
    write_safe,
)
from tests.support.servers import serving_ranges

REFLECTANCE, _ = lake_scene()
GREENLAND = "LC08_L2SP_005009_20150710_20200908_02_T2"


def sources(*addresses):
    return [source for _, source in find_sources(addresses)]


def read(product, bands=COMMON, flags=DEFAULT_FLAGS, box=None):
    if isinstance(product, Unreadable):
        raise DataError(product.problem)
    with open_product(product, bands, flags) as layer:
        return layer.read(range(len(bands)), box or Box(0, 0, *layer.shape))


def assert_is_the_scene(product, bands=4):
    values, hidden = read(product, COMMON[:bands])
    np.testing.assert_allclose(values, REFLECTANCE[:bands] * 1e4, atol=0.51)
    assert not hidden.any()


@pytest.mark.parametrize("mtl", ["txt", "xml", "json"])
@pytest.mark.parametrize(("sensor", "level"), [("LT05", 2), ("LE07", 1), ("LC08", 2), ("LC09", 1)])
def test_landsat_is_calibrated_by_its_own_level(tmp_path, sensor, level, mtl):
    [product] = sources(write_landsat(tmp_path, landsat_id(sensor, level), REFLECTANCE, mtl=mtl))
    assert (product.sensor.name, product.date) == (f"Landsat {sensor[3]}", date(2020, 8, 15))
    assert not product.diagnostics_under(DEFAULT_FLAGS)
    assert_is_the_scene(product, 6)


def test_every_packaging_of_landsat_is_the_same_product(tmp_path):
    folder = write_landsat(tmp_path / "outer" / "a b", name := landsat_id(), REFLECTANCE)
    packed = [archive(folder, tmp_path / f"x{end}") for end in (".tar", ".tar.gz", ".zip")]
    before = sorted(tmp_path.rglob("*"))
    for given in (
        *([path] for path in (folder, folder.parent, folder / f"{name}_MTL.txt", *packed)),
        sorted(folder.iterdir()),
    ):
        [product] = sources(*given)
        assert product.name == name
        assert_is_the_scene(product)
    assert sorted(tmp_path.rglob("*")) == before


def test_the_greenland_scene_has_its_published_figures(real_data):
    [product] = sources(real_data("products") / GREENLAND)
    with open_product(product, ["green", "nir", "swir1"], DEFAULT_FLAGS) as layer:
        values, hidden = layer.read(range(3), Box(0, 0, 512, 512))
    assert (~hidden).sum() == 53_794
    assert values[:, ~hidden].mean(axis=1) == pytest.approx([9649, 8408, 546], abs=0.6)
    assert layer.footprint.pixels == pytest.approx(137_372, rel=0.01)


def test_real_landsat_metadata(real_data, tmp_path):
    for mtl in real_data("products").glob("metadata_only/*_MTL.*"):
        name, number = mtl.name[:40], 4 if mtl.name.startswith("LC") else 3
        write_band(tmp_path / f"{name}_SR_B{number}.TIF", np.full((4, 4), 20_000, np.uint16))
        [product] = sources(shutil.copy(mtl, tmp_path))
        assert read(product, ["red"])[0] == pytest.approx(3500)
    [item] = sources(*real_data("products").glob("metadata_only/*_stac.json"))
    assert (item.sensor.name, item.date, item.quality.kind.name) == (
        "Landsat 7",
        date(2010, 1, 9),
        "QA_PIXEL",
    )
    assert item.band("red")[::2][:2] == ("SR_B3", pytest.approx(0.275))


@pytest.mark.parametrize(("baseline", "expected"), [("0212", 3000), ("0301", 3000), ("0400", 2000)])
def test_real_sentinel2_metadata(real_data, tmp_path, baseline, expected):
    [metadata] = real_data("products").glob(f"metadata_only/*_N{baseline}_*/MTD_MSI*.xml")
    listed = re.findall(r"<IMAGE_FILE>(.*_B(?:04|11)(?:_(\d\d)m)?)<", metadata.read_text())
    for name, metres in listed:
        side = 120 // int(metres or 10)
        write_band(tmp_path / f"{name}.jp2", np.full((side, side), 3000, np.uint16), 120 / side)
    [product] = sources(shutil.copy(metadata, tmp_path))
    assert product.name == metadata.parent.stem
    assert read(product, ["red", "swir1"])[0].tolist() == np.full((2, 12, 12), expected).tolist()


@pytest.mark.parametrize(("level", "baseline"), [(2, "02.12"), (2, "04.00"), (1, "05.10")])
def test_sentinel2_is_read_at_its_finest_with_its_offset(tmp_path, level, baseline):
    # Each band has another offset, so that a miscounted band_id shows.
    offsets = [-1000 - 10 * n for n in range(13)] if baseline > "04" else None
    safe = write_safe(tmp_path, REFLECTANCE, level, baseline, offsets=offsets)
    for given in (safe, archive(safe, tmp_path / "x.zip")):
        [product] = sources(given)
        assert (product.name, product.date) == (safe.stem, date(2022, 8, 15))
        assert_is_the_scene(product)
        np.testing.assert_allclose(
            read(product, ["swir2"])[0][0], REFLECTANCE[5, ::2, ::2] * 1e4, atol=0.51
        )


def test_a_coarse_band_is_interpolated_without_its_fill_and_alike_in_any_window(tmp_path):
    ramp = REFLECTANCE.copy()
    ramp[4] = 0.1 + 0.001 * np.arange(48)
    ramp[4, 20:30, 20:30] = np.nan
    [product] = sources(write_safe(tmp_path, ramp))
    (_, whole), hidden = read(product, ["red", "swir1"])
    np.testing.assert_array_equal(hidden, np.isnan(ramp[4]))
    # A 20 m pixel holds the value of its left half, and its centre is 5 m further right.
    np.testing.assert_allclose(whole[5, 1:-1], 995 + 10 * np.arange(1, 47), atol=0.01)
    assert whole[25, [19, 30]].tolist() == [1180, 1300]
    for box in (Box(19, 19, 1, 1), Box(7, 13, 21, 17), Box(30, 31, 18, 17)):
        np.testing.assert_array_equal(
            read(product, ["red", "swir1"], box=box)[0][1], whole[box.slices]
        )


@pytest.mark.parametrize(
    ("flags", "hidden"),
    [
        (DEFAULT_FLAGS, {"fill", "dilated", "cloud", "shadow"}),
        (["cloud"], {"fill", "cloud"}),
        (["snow", "shadow"], {"fill", "snow", "shadow"}),
        ([], {"fill"}),
    ],
)
def test_the_chosen_flags_hide_pixels(tmp_path, flags, hidden):
    qa = np.resize(list(QA.values()), (48, 48))
    [landsat] = sources(write_landsat(tmp_path / "l", landsat_id(), REFLECTANCE, qa))
    assert {
        name for name, gone in zip(QA, read(landsat, flags=flags)[1][0], strict=False) if gone
    } == hidden

    [sentinel] = sources(write_safe(tmp_path, REFLECTANCE, scl=np.arange(24) % 12))
    classes = {"fill": [0, 1], "shadow": [3], "cloud": [8, 9], "cirrus": [10], "snow": [11]}
    expected = sorted(n for flag in ("fill", *flags) for n in classes.get(flag, []))
    assert np.flatnonzero(read(sentinel, flags=flags)[1][0, :24:2]).tolist() == expected


def test_level_1c_has_a_cloud_mask_of_its_own(tmp_path):
    safe = write_safe(tmp_path, REFLECTANCE, level=1)
    assert "no MSK_CLASSI band" in sources(safe)[0].diagnostics_under(DEFAULT_FLAGS)[0].message
    mask = np.zeros((3, 8, 8), np.uint8)
    mask[0, 0] = mask[1, 1] = mask[2, 2] = 1
    write_band(safe / "GRANULE/L_T45RVL/QI_DATA/MSK_CLASSI_B00.jp2", mask, 60)
    assert np.flatnonzero(read(sources(safe)[0])[1].all(axis=1)).tolist() == list(range(12))


def test_each_raster_of_a_clipped_product_keeps_its_own_grid(tmp_path):
    folder = write_landsat(tmp_path, name := landsat_id(), REFLECTANCE, bands=["red", "nir"])
    with rasterio.open(folder / f"{name}_SR_B5.TIF") as file:
        part = file.read(1)[10:, 6:]
    write_band(folder / f"{name}_SR_B5.TIF", part, corner=(CORNER[0] + 180, CORNER[1] - 300))
    values, hidden = read(sources(folder)[0], ["red", "nir"])
    assert not hidden[10:, 6:].any()
    assert hidden.sum() == 48 * 48 - 38 * 42
    np.testing.assert_allclose(values[:, 10:, 6:], REFLECTANCE[2:4, 10:, 6:] * 1e4, atol=0.2)
    with pytest.raises(DataError, match=r"lacks blue. It has red \(SR_B4\), nir \(SR_B5\)"):
        read(sources(folder)[0], ["blue", "red"])


def test_what_a_product_lacks_is_said(tmp_path):
    [surface] = sources(write_landsat(tmp_path / "2", landsat_id(), REFLECTANCE, None, mtl=None))
    assert_is_the_scene(surface)
    metadata, quality = surface.diagnostics_under(["cloud"])
    assert "no MTL" in metadata.message
    assert "no QA_PIXEL" in quality.message
    assert len(surface.diagnostics_under([])) == 1
    [raw] = sources(write_landsat(tmp_path / "1", landsat_id(level=1), REFLECTANCE, mtl=None))
    assert (raw.units, raw.band("red").scale) == ("digital numbers", 1)


def test_damaged_products_are_refused_by_name_and_in_silence(tmp_path, capfd):
    def refused(path, message):
        with pytest.raises(DataError, match=message):
            read(sources(path)[0])

    def halve(path):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
        return path

    folder = write_landsat(tmp_path / "l", name := landsat_id(), REFLECTANCE)
    refused(halve(archive(folder, tmp_path / "x.tar")), "x.tar.* cannot be read")
    write_band(folder / f"{name}_SR_B4.TIF", REFLECTANCE[2].astype(np.float32))
    refused(folder, "SR_B4.TIF holds fractions")
    (folder / f"{name}_MTL.txt").write_text("GROUP = L1_METADATA_FILE")
    refused(folder, "MTL.txt has no REFLECTANCE_MULT_BAND_2 in LEVEL2")

    safe = write_safe(tmp_path, REFLECTANCE)
    refused(halve(archive(safe, tmp_path / "x.zip")), "x.zip cannot be read")
    halve(next(safe.rglob("*B03_10m.jp2")))
    refused(safe, "B03_10m.jp2 cannot be read")
    metadata = safe / "MTD_MSIL2A.xml"
    metadata.write_text(metadata.read_text().replace("BOA_ADD_OFFSET", "OTHER"))
    refused(safe, "baseline 05.00 has an offset")
    metadata.unlink()
    refused(safe, "does not hold a Sentinel-2 MTD")
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("added", "scaling", "properties", "message"),
    [
        (1000, None, {}, None),
        (0, {"scale": 1e-4, "offset": 0}, {}, None),
        (0, None, {"earthsearch:boa_offset_applied": True}, None),
        (1000, {}, {"s2:processing_baseline": "04.00"}, None),
        (0, {}, {"s2:processing_baseline": "02.12"}, None),
        (0, None, {"earthsearch:boa_offset_applied": False}, "offset was probably applied"),
        (0, {}, {}, "gives no offset"),
        (0, {"scale": 1e-4}, {"s2:processing_baseline": "05.00"}, "a scale and no offset"),
    ],
)
def test_a_stac_offset_is_added_once_or_refused(tmp_path, added, scaling, properties, message):
    [product] = sources(write_item(tmp_path, "a", REFLECTANCE, added, scaling, **properties))
    if message is None:
        assert_is_the_scene(product, 6)
        return
    with pytest.raises(DataError, match=message):
        read(product)


def test_collections_and_pages_lead_to_their_items(tmp_path):
    items = [json.loads(write_item(tmp_path, name, REFLECTANCE).read_text()) for name in "ab"]
    links = [{"rel": "item", "href": f"../{name}.json"} for name in ("a", "absent", "b")]
    documents = {
        "sub/collection.json": {"type": "Collection", "stac_version": "1.0.0", "links": links},
        "2.json": {"type": "FeatureCollection", "features": items[1:]},
        "1.json": {"type": "FeatureCollection", "features": items[:1]}
        | {"links": [{"rel": "next", "href": "2.json"}]},
    }
    (tmp_path / "sub").mkdir()
    for name, document in documents.items():
        (tmp_path / name).write_text(json.dumps(document))
    with serving_ranges(tmp_path) as host:
        for base in (host, tmp_path):
            a, absent, b = sources(f"{base}/sub/collection.json")
            assert "absent.json cannot be" in absent.problem
            assert [product.name for product in (a, b, *sources(f"{base}/1.json"))] == [*"abab"]
            assert_is_the_scene(b)


def test_only_the_windows_and_bands_that_are_needed_are_fetched(tmp_path):
    noise = np.random.default_rng(0).uniform(0.1, 0.9, (1, 1536, 1536)).repeat(6, 0)
    write_item(tmp_path, "a", noise, 0, {"scale": 1e-4, "offset": 0})
    with serving_ranges(tmp_path, sent=(sent := [])) as host:
        values, _ = read(sources(f"{host}/a.json")[0], ["red"], box=Box(600, 600, 8, 8))
    np.testing.assert_allclose(values[0], noise[2, 600:608, 600:608] * 1e4, atol=0.51)
    assert {name for name, _ in sent} == {"a.json", "a/B04.tif", "a/SCL.tif"}
    assert sum(size for _, size in sent) < (tmp_path / "a/B04.tif").stat().st_size / 4


@pytest.mark.parametrize("target", ["a.json", "a/B04.tif"])
@pytest.mark.parametrize(
    ("fault", "told"), [(404, "404"), (500, "500"), ("silence", "timed out|too slow")]
)
def test_a_failing_server_is_named(tmp_path, monkeypatch, capfd, target, fault, told):
    monkeypatch.setattr("cryobench.geo.assets.SECONDS_OF_SILENCE", 1)
    monkeypatch.setattr("cryobench.geo.assets.SECONDS_BEFORE_RETRY", 0.01)
    write_item(tmp_path, "a", REFLECTANCE)
    with serving_ranges(tmp_path, {target: fault}) as host, pytest.raises(DataError) as caught:
        read(sources(f"{host}/a.json?token=secret")[0])
    assert re.match(f"{host}/{target} cannot be .*({told})", str(caught.value))
    assert "secret" not in str(caught.value)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("seed", range(6))
def test_a_footprint_is_the_convex_hull(seed):
    imaged = np.random.default_rng(seed).random((20, 30)) < (0.002, 0.02, 0.5)[seed % 3]
    footprint = Footprint(imaged.shape)
    for box in (Box(8, 0, 12, 30), Box(0, 10, 10, 20), Box(0, 0, 9, 11)):
        footprint.add(box, imaged[box.slices])
    hull = shapely.MultiPoint(np.argwhere(imaged)).convex_hull
    assert footprint.pixels == shapely.intersects_xy(hull, *np.indices(imaged.shape)).sum()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (GREENLAND, date(2015, 7, 10)),
        ("LE71400412000304SGS00_B4.tif", date(2000, 10, 30)),
        ("HLS.L30.T22WEB.2019200T150000.v2.0.tif", date(2019, 7, 19)),
        ("lake_2021-03-04.tif", date(2021, 3, 4)),
        ("S1A_20200102T030405.tif", date(2020, 1, 2)),
        ("export-0000000000-0000000060.tif", None),
        ("chip_20191399.tif", None),
    ],
)
def test_dates_in_names(name, expected):
    assert acquisition_in(name).date == expected


@pytest.mark.parametrize(
    ("file", "bands", "expected"),
    [
        ("LE07_x.tif", "B1 B2 B3 B4", "blue green red nir"),
        ("clip_LC08_x.tif", "SR_B4 b05 slope", "red nir slope"),
        ("LT51400411990304SGS00.tif", "B5 B7", "swir1 swir2"),
        ("LE07_x.tif", "B2 B3 B4 B8", "B2 B3 B4 B8"),
        ("LC08_x.tif", "B4 B11 B12", "B4 B11 B12"),
    ],
)
def test_numbers_are_landsats_unless_they_cannot_be(file, bands, expected):
    assert sensor_of(file).meanings(bands.split()) == expected.split()


@pytest.mark.parametrize("keeps_names", [True, False])
def test_a_landsat_item_has_landsats_bands_and_flags(tmp_path, keeps_names):
    write_landsat(tmp_path, name := landsat_id("LE07"), REFLECTANCE, "shadow")
    parts = {"blue": "SR_B1", "green": "SR_B2", "red": "SR_B3", "nir08": "SR_B4"}
    assets = {key: {"href": f"{name}_{part}.TIF"} for key, part in parts.items()}
    for asset in assets.values():
        asset["bands"] = [{"raster:scale": 2.75e-5, "raster:offset": -0.2}]
    assets["qa_pixel"] = {"href": f"{name}_QA_PIXEL.TIF"}
    for key, asset in assets.items() if not keeps_names else ():
        asset["href"] = (tmp_path / asset["href"]).rename(tmp_path / f"{key}.tif").name
    item = {"type": "Feature", "stac_version": "1.1.0", "id": "a", "assets": assets, "links": []}
    item["properties"] = {"datetime": "2020-08-15T05:00:00Z", "platform": "landsat-7"}
    (tmp_path / "a.json").write_text(json.dumps(item))
    [product] = sources(tmp_path / "a.json")
    values, hidden = read(product, COMMON[:4])
    np.testing.assert_allclose(values, REFLECTANCE[:4] * 1e4, atol=0.2)
    assert (product.sensor.name, hidden.all()) == ("Landsat 7", True)
