"""Each sensor's files give the values that they were made from, whatever lies beside them."""

import json
from contextlib import chdir
from datetime import date
from pathlib import Path

import numpy as np
import pytest

from cryobench.core.bands import DEFAULT_FLAGS
from cryobench.core.errors import DataError
from cryobench.geo.products import open_product
from cryobench.geo.sensors import sensor_of
from cryobench.geo.sources import PlainFile
from tests.fakes.products import (
    COMMON,
    archive,
    backscatter,
    counts,
    hyp3_id,
    lake_scene,
    landsat_id,
    write_band,
    write_hls,
    write_hyp3,
    write_item,
    write_landsat,
    write_planet,
)
from tests.geo.test_products import REFLECTANCE, assert_is_the_scene, read, sources

POWER, _ = backscatter()
OPERA = "OPERA_L2_RTC-S1_T012-023801-IW1_20200815T121502Z_20231019T232415Z_S1A_30_v1.0"
GRD = "S1A_IW_GRDH_1SDV_20200815T121500_20200815T121525_033912_03EF1A"
PLANET, DAY = "20200815_041500_97_222f", date(2020, 8, 15)


def by_column(*values):
    """Flags whose first columns have these values, and the rest the first."""
    flags = np.full((48, 48), values[0], np.uint8)
    flags[:, : len(values)] = values
    return flags


def hidden_columns(product, band, flags=DEFAULT_FLAGS):
    return np.flatnonzero(read(product, [band], flags)[1][0]).tolist()


def packagings(folder):
    """Its one product, from its folder, its loose files and a zip."""
    zipped = archive(folder, folder.parent / "zips" / f"{folder.name}.zip")
    for given in ([folder], sorted(folder.iterdir()), [zipped]):
        [product] = sources(*given)
        assert product.date == DAY
        yield product


def item_of(folder, identity, assets, collection="any", **properties):
    item = {"type": "Feature", "stac_version": "1.0.0", "id": identity, "geometry": None}
    item |= {"links": [], "assets": assets, "collection": collection}
    item["properties"] = {"datetime": "2020-08-15T12:15:00Z"} | properties
    (folder / f"{identity}.json").write_text(json.dumps(item))
    return folder / f"{identity}.json"


@pytest.mark.parametrize("kind", ["L30", "S30"])
def test_hls_hides_what_fmask_flags(tmp_path, kind):
    # Aerosol alone, cloud, beside cloud, shadow, snow, water and fill.
    fmask = by_column(192, 66, 68, 72, 80, 96, 255)
    folder = write_hls(tmp_path / "a", f"HLS.{kind}.T45RVL.2020228T044701.v2.0", REFLECTANCE, fmask)
    for product in packagings(folder):
        np.testing.assert_allclose(read(product)[0], REFLECTANCE * 1e4, atol=0.51)
        assert hidden_columns(product, "red") == [1, 2, 3, 6]
    assert hidden_columns(product, "red", ["snow"]) == [4, 6]


def test_an_item_and_its_files_are_one_scene_and_a_closed_bucket_is_passed_over(tmp_path):
    name = "HLS.L30.T45RVL.2020228T044701.v2.0"
    write_hls(tmp_path, name, REFLECTANCE)
    files = {band: f"{name}.{band}.tif" for band in ("B02", "B03", "B04", "B05", "B06", "B07")}
    assets = {band: {"href": file} for band, file in files.items()}
    assets |= {f"s3_{band}": {"href": f"s3://closed/{file}"} for band, file in files.items()}
    item_of(tmp_path, name, assets)
    [product] = sources(*sorted(tmp_path.iterdir(), key=lambda path: path.stem != name))
    assert all(band.asset.file for band in product.bands.values())


@pytest.mark.parametrize("scale", "pad")
def test_hyp3_is_read_in_any_units_from_any(tmp_path, scale):
    # Tested, and then true layover, layover, true shadow and shadow.
    folder = write_hyp3(tmp_path / "a", hyp3_id(scale), POWER, by_column(1, 3, 5, 9, 17))
    for product in packagings(folder):
        for units, expected in (("power", POWER), ("decibels", 10 * np.log10(POWER))):
            found = read(product.as_backscatter(units), ["VV", "VH"])[0]
            np.testing.assert_allclose(found, expected, rtol=1e-5)
        assert hidden_columns(product, "VV") == [1, 2, 3, 4]
    assert hidden_columns(product, "VV", []) == []


def test_opera_has_its_track_and_mask(tmp_path):
    write_band(tmp_path / f"a/{OPERA}_VV.tif", POWER[0], nodata=np.nan)
    write_band(tmp_path / f"a/{OPERA}_mask.tif", by_column(0, 1, 2, 3, 255), nodata=255)
    for ending in (".h5", ".iso.xml", "_BROWSE.png", "_BROWSE_low-res.png", "_VV.tif.md5"):
        (tmp_path / f"a/{OPERA}{ending}").touch()
    for product in packagings(tmp_path / "a"):
        assert (product.units, product.taken.orbit) == ("power", "track 12")
        assert hidden_columns(product, "VV") == [1, 2, 3, 4]


@pytest.mark.parametrize(("name", "unit"), [(f"{GRD}_rtc", ""), (GRD, "dB")])
def test_a_corrected_radar_item_is_in_power_unless_it_says_otherwise(tmp_path, name, unit):
    write_band(tmp_path / "iw-vv.rtc.tiff", 10 * np.log10(POWER[0]) if unit else POWER[0])
    assets = {"vv": {"href": "iw-vv.rtc.tiff", "raster:bands": [{"nodata": -32768, "unit": unit}]}}
    [product] = sources(item_of(tmp_path, name, assets, "sentinel-1-rtc"))
    found = read(product.as_backscatter("power"), ["VV"])[0]
    np.testing.assert_allclose(found, POWER[:1], rtol=1e-5)
    assert "no mask of layover" in product.diagnostics_under(DEFAULT_FLAGS)[0].message


def test_a_raw_radar_product_is_refused_with_what_to_do(tmp_path):
    (safe := tmp_path / f"{GRD}_9C1D.SAFE").mkdir()
    slc = GRD.replace("GRDH", "SLC_")
    files = safe / "manifest.safe", tmp_path / f"{slc}_9C1D.zip", safe / "s1a-iw-grd-vv-001.tiff"
    for file in files:
        file.touch()
    found = sources(safe, *files, item_of(tmp_path, GRD, {}, "sentinel-1-grd"))
    assert ["terrain-corrected (RTC)" in own.problem for own in found] == [True] * 5


@pytest.mark.parametrize(
    ("start", "parts", "factor"),
    [
        ("AST_07XT_004", "_SRF_VNIR_B01 _SRF_VNIR_B02 _SRF_VNIR_B03N _SRF_SWIR_B04", 10),
        ("AST_07_003", "_86.SurfaceReflectanceVNIR.Band{}", 10),
        ("AST_L1T_004", "_VNIR_B01 _VNIR_B02 _VNIR_B03N _SWIR_B04", 1),
    ],
)
def test_aster_is_reflectance_or_says_that_it_is_not(tmp_path, start, parts, factor):
    name, stored = f"{start}08152020050102_20250531042133", counts(REFLECTANCE[1:5] * 1000)
    parts = parts.split() if " " in parts else [parts.format(n) for n in ("1", "2", "3N")]
    for part, plane in zip(parts, stored, strict=False):
        write_band(tmp_path / f"a/{name}{part}.tif", plane)
    for ending in ("_SRF_VNIR_QA_DataPlane.tif", "_BR.2.VNIR.jpg", ".cmr.xml", "_86.hdf.met"):
        (tmp_path / f"a/{name}{ending}").touch()
    for product in packagings(tmp_path / "a"):
        assert (read(product, ["green", "red", "nir"])[0] == stored[:3] * factor).all()
    told = " ".join(own.message for own in product.diagnostics_under(DEFAULT_FLAGS))
    assert "cloud is not masked" in told
    assert ("digital numbers" in told) == (factor == 1)


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [5, 0, 5, 1, 5, 2, 5, 3]])
def test_planetscope_of_four_or_eight_bands(tmp_path, order):
    kind, cloud = "AnalyticMS_SR" + "_8b_harmonized" * (len(order) == 8), by_column(0, 1)
    write_planet(tmp_path / "a", PLANET, REFLECTANCE[order] * 1e4, kind, cloud)
    for product in packagings(tmp_path / "a"):
        np.testing.assert_allclose(read(product, COMMON[:4])[0], REFLECTANCE[:4] * 1e4, atol=0.51)
        assert hidden_columns(product, "red") == [1]


def test_planetscope_radiance_is_calibrated_and_never_stands_in_for_another_file(tmp_path):
    radiance = write_planet(tmp_path, PLANET, REFLECTANCE[:4] / 2e-5, "AnalyticMS")
    assert sources(radiance)[0].units == "digital numbers"
    bands = "<ps:reflectanceCoefficient>2e-05</ps:reflectanceCoefficient>" * 4
    metadata = tmp_path / f"{PLANET}_3B_AnalyticMS_metadata_clip.xml"
    metadata.write_text(f'<ps:E xmlns:ps="urn:test">{bands}</ps:E>')
    write_planet(tmp_path, PLANET, REFLECTANCE[:4])
    assert_is_the_scene(*sources(radiance))
    assert "two versions" in sources(tmp_path)[0].problem


def test_two_clips_of_a_product_are_not_mixed(tmp_path):
    for lake in "ab":
        write_landsat(tmp_path / lake, landsat_id(), REFLECTANCE)
    assert "two versions" in sources(tmp_path)[0].problem


def test_a_browse_image_alone_is_a_plain_file(tmp_path):
    pictures = sorted(write_hyp3(tmp_path, hyp3_id(), POWER).glob("*.png"))
    assert sources(*pictures) == list(map(PlainFile, pictures))
    assert not PlainFile(pictures[0]).quality


@pytest.mark.parametrize("has_mtl", [True, False])
def test_an_early_landsat_items_radiance_is_not_taken_for_reflectance(tmp_path, has_mtl):
    name = "LM02_L1TP_150041_19761015_20200907_02_T2"
    write_band(tmp_path / f"{name}_B5.TIF", np.full((4, 4), 150, np.uint8))
    (tmp_path / f"{name}_MTL.txt").write_text(
        "GROUP = IMAGE_ATTRIBUTES\nSUN_ELEVATION = 30\nGROUP = LEVEL1_RADIOMETRIC_RESCALING\n"
        "REFLECTANCE_MULT_BAND_5 = 0.002\nREFLECTANCE_ADD_BAND_5 = -0.01\n"
    )
    radiance = {"scale": 0.82, "offset": 1.1, "unit": "watt/steradian/square_meter/micrometer"}
    assets = {"red": {"href": f"{name}_B5.TIF", "raster:bands": [radiance]}}
    if has_mtl:
        assets["mtl.txt"] = {"href": f"{name}_MTL.txt"}
    else:
        assets["red"]["href"] = (tmp_path / assets["red"]["href"]).rename(tmp_path / "r.tif").name
    [product] = sources(item_of(tmp_path, "a", assets, platform="landsat-2"))
    expected = ("reflectance", pytest.approx(5800)) if has_mtl else ("digital numbers", 150)
    assert (product.units, read(product, ["red"])[0][0, 0, 0]) == expected


def test_an_offset_that_was_applied_shows_over_ice_in_a_band_that_is_not_used(tmp_path):
    ice = np.ones_like(REFLECTANCE) * np.reshape([0.7, 0.7, 0.7, 0.6, 0.04, 0.02], (6, 1, 1))
    assert read(*sources(write_item(tmp_path, "a", ice)), ["red"])[0] == pytest.approx(7000)
    with pytest.raises(DataError, match="B12 has a negative"):
        read(*sources(write_item(tmp_path, "b", ice, added=0)), ["red"])


def test_saturation_is_measured_and_not_hidden(tmp_path):
    name, flags = landsat_id("LE07"), np.zeros((48, 48), np.uint16)
    flags[:12], flags[12:24] = 0b101, 0b001
    write_band(tmp_path / f"{name}_QA_RADSAT.TIF", flags)
    [product] = sources(write_landsat(tmp_path, name, lake_scene()[0]))
    with open_product(product, COMMON[:3], DEFAULT_FLAGS) as layer:
        assert layer.saturated() == {"blue": 0.5, "red": 0.25}
    assert_is_the_scene(product)


@pytest.mark.parametrize(
    ("name", "band", "flags"),
    [
        (landsat_id() + "_{}.TIF", "SR_B4", "QA_PIXEL"),
        ("imja_" + landsat_id() + "_{}_clip.tif", "SR_B4", "QA_PIXEL"),
        ("HLS.S30.T45RVL.2020228T044701.v2.0.{}.subset.tif", "B8A", "Fmask"),
        ("HLSL30.020_{}_doy2020228_aid0001.tif", "B04", "Fmask"),
        (hyp3_id() + "_{}.tif_clipped_to_imja.tif", "VV", "ls_map"),
        (OPERA + "_{}_clip.tif", "VH", "mask"),
        ("{}/T45RVL_20200815T050000_{}.jp2", "R10m B04_10m", "R20m SCL_20m"),
        ("{}.tif", "B04", "SCL"),
    ],
)
def test_a_band_file_finds_its_own_flags(tmp_path, name, band, flags):
    band, flags = (Path(name.format(*part.split())) for part in (band, flags))
    with chdir(tmp_path):
        for path in (band, flags.with_name(f"other_{flags.name}")):
            path.parent.mkdir(exist_ok=True)
            path.touch()
        assert not PlainFile(tmp_path / band).quality
    (again := tmp_path / "again" / flags).parent.mkdir(parents=True)
    again.touch()
    (tmp_path / "again" / band).parent.mkdir(exist_ok=True)
    with chdir(tmp_path / "again"):
        assert Path(PlainFile(band).quality.asset.address) == again


@pytest.mark.parametrize(
    ("ending", "units"),
    [
        ("_VV.tif", "amplitude"),
        ("_VV.tif_clipped_to_imja.tif", "amplitude"),
        ("_VH_clip.tif", "amplitude"),
        ("_VV_dB.tif", None),
        ("_rgb.tif", None),
    ],
)
def test_a_clipped_radar_file_keeps_its_units(ending, units):
    name = hyp3_id("a") + ending
    assert sensor_of(name).backscatter_in(name) == units
