"""The same scene, saved as people really save it, gives the same pixels or a clear refusal."""

import json
import unicodedata

import numpy as np
import pyogrio
import pytest
import rasterio.shutil
import shapely
from PIL import Image
from rasterio.transform import Affine, from_origin
from rasterio.warp import transform

from cryobench.core.errors import DataError
from cryobench.core.labels import IGNORED, NO_DATA
from cryobench.geo import rasters
from tests.support.folders import UserFolder

RNG = np.random.default_rng(0)
IMAGE = RNG.integers(1, 256, (3, 24, 32), np.uint8)
MASK = np.zeros((24, 32), np.uint8)
MASK[2:10, 4:20] = 1
GRID = from_origin(4e5, 3e6, 10, 10)
UTM = {"crs": "EPSG:32645", "transform": GRID}
RGB = ["red", "green", "blue"]
EDGE = np.zeros((24, 32), bool)
EDGE[:, :3] = True


@pytest.fixture
def folder(tmp_path):
    return UserFolder(tmp_path / "Glaciers d'Écrins [2026]")


@pytest.fixture
def read(folder):
    """Copies the one scene into all three splits, and reads it back."""

    def read(image, mask, **settings):
        for split in ("train", "val", "test"):
            (folder.root / split).mkdir(parents=True, exist_ok=True)
            for write, name in ((image, "image"), (mask, "mask")):
                write(folder.root / split / name)
        patterns = {
            "images": f"{{split}}/image.{image.suffix}",
            "masks": f"{{split}}/mask.{mask.suffix}",
        }
        return folder.pixels(**({"bands": RGB} | patterns | settings))["image"]

    return read


def saved(suffix, write):
    def save(stem):
        write(stem.with_suffix(f".{suffix}"))

    save.suffix = suffix.lower()
    return save


def tiff(values, suffix="tif", change=lambda file: None, **profile):
    def write(path):
        planes = values.reshape(-1, *values.shape[-2:])
        count, height, width = planes.shape
        size = {"count": count, "height": height, "width": width, "dtype": planes.dtype}
        with rasterio.open(path, "w", **({"driver": "GTiff"} | size | UTM | profile)) as file:
            file.write(planes)
            change(file)

    return saved(suffix, write)


def picture(values, suffix="png", convert=lambda image: image, **options):
    pixels = np.moveaxis(values, 0, -1) if values.ndim == 3 else values
    return saved(suffix, lambda path: convert(Image.fromarray(pixels)).save(path, **options))


def npy(values):
    return saved("npy", lambda path: np.save(path, values))


def paletted(indices, colours, **options):
    def convert(image):
        image = image.convert("P")
        image.putpalette([part for colour in colours for part in colour])
        return image

    return picture(indices, convert=convert, **options)


def vrt(path):
    tiff(IMAGE)(path.with_name("source"))
    rasterio.shutil.copy(path.with_name("source.tif"), path, driver="VRT")


def scaled(file):
    file.scales, file.offsets = [0.5] * 3, [-100] * 3


def with_alpha(values, hidden):
    return np.concatenate([values.reshape(-1, 24, 32), 255 * ~hidden[None].astype(bool)]).astype(
        np.uint8
    )


@pytest.mark.parametrize(
    ("image", "settings"),
    [
        (tiff(IMAGE, "TIF"), {}),
        (tiff(IMAGE, "tiff", driver="COG"), {}),
        (tiff(IMAGE, "jp2", driver="JP2OpenJPEG", reversible=True, quality=100), {}),
        (saved("vrt", vrt), {}),
        (picture(IMAGE), {}),
        (picture(with_alpha(IMAGE, 0 * EDGE)), {}),
        (npy(IMAGE), {}),
        (npy(np.moveaxis(IMAGE, 0, -1).astype(">f8")), {}),
        (tiff(IMAGE.astype(np.float64)), {}),
        (tiff(2 * IMAGE.astype(np.int16) + 200, change=scaled), {}),
        (tiff(4 * IMAGE.astype(np.uint16) + 1000), {"scale": 0.25, "offset": -250}),
        (tiff(IMAGE[::-1], change=lambda f: setattr(f, "descriptions", ("B02", "B03", "B04"))), {}),
    ],
)
def test_images(read, image, settings):
    found = read(image, tiff(MASK), **settings)
    np.testing.assert_array_equal(found.image, IMAGE)
    np.testing.assert_array_equal(found.labels, MASK)


def test_jpeg_is_as_close_as_its_compression(read):
    found = read(
        picture(IMAGE, "JPEG", quality=100, subsampling=0),
        picture(MASK),
        images="{split}/image.jpg",
    )
    assert np.abs(found.image.astype(int) - IMAGE).max() <= 5


@pytest.mark.parametrize(
    "image",
    [
        *(
            picture(IMAGE[0], convert=lambda i, mode=mode: i.convert(mode))
            for mode in ("RGB", "RGBA", "LA")
        ),
        paletted(255 - IMAGE[0], [(255 - level,) * 3 for level in range(256)]),
    ],
)
def test_grey_saved_in_colour_is_one_band(read, image):
    np.testing.assert_array_equal(read(image, picture(MASK), bands=["TIR"]).image, IMAGE[:1])


@pytest.mark.parametrize(
    ("image", "settings"),
    [
        (tiff(np.where(EDGE, np.nan, IMAGE).astype(np.float32)), {}),
        (tiff(np.where(EDGE, -9999, IMAGE.astype(np.int16)), nodata=-9999), {}),
        (tiff(np.where(EDGE, -9999, IMAGE.astype(np.int16))), {"nodata": -9999}),
        (tiff(np.where(EDGE, np.finfo("f4").min, IMAGE).astype("f4"), nodata=-3.40282e38), {}),
        (tiff(IMAGE * ~EDGE, nodata=0), {}),
        (tiff(IMAGE, change=lambda file: file.write_mask(~EDGE)), {}),
        (picture(with_alpha(IMAGE, EDGE)), {}),
    ],
)
def test_every_kind_of_nodata_is_kept_out(read, image, settings):
    found = read(image, tiff(MASK), **settings)
    np.testing.assert_array_equal(found.labels, np.where(EDGE, NO_DATA, MASK))
    np.testing.assert_array_equal(found.image, IMAGE * ~EDGE)


@pytest.mark.parametrize("profile", [{}, {"nodata": 0, "photometric": "minisblack"}])
def test_water_that_is_black_in_near_infrared_is_still_scored(read, profile):
    image = np.concatenate([IMAGE, 200 * (1 - MASK[None])])
    found = read(tiff(image, **profile), tiff(MASK), bands=[*RGB, "nir"])
    np.testing.assert_array_equal(found.labels, MASK)


def test_bands_in_separate_files_at_two_resolutions(folder):
    coarse = IMAGE[2, ::2, ::2]
    for name in "abc":
        folder.write(f"{name}_red.tif", IMAGE[0], **UTM)
        folder.write(f"{name}_green.tif", IMAGE[1], **UTM)
        folder.write(f"{name}_swir1.tif", coarse, crs=UTM["crs"], transform=GRID @ Affine.scale(2))
        folder.write(f"masks/{name}.tif", MASK, **UTM)
    found = folder.pixels(images="{stem}_{band}.tif", bands=["green", "red", "swir1"])["a"]
    np.testing.assert_array_equal(
        found.image, [IMAGE[1], IMAGE[0], np.kron(coarse, np.ones((2, 2)))]
    )


BLACK_AND_WHITE = {"classes": {"ice": 0, "lake": 255}}
RED_LAKES = {"classes": {"ice": "#0000ff", "lake": "#FF0000"}}
COLOURED = np.array([[0, 0, 255], [255, 0, 0]], np.uint8)[MASK].transpose(2, 0, 1)
WHITE_FIRST = [(255, 255, 255), (0, 0, 0)]
INVERTED_PALETTE = paletted(255 * MASK, [(255 - level,) * 3 for level in range(256)])


@pytest.mark.parametrize(
    ("mask", "settings"),
    [
        (tiff(MASK.astype(np.float32)), {}),
        (npy(MASK.astype(bool)), {}),
        (picture(MASK.astype(bool)), {}),
        (picture(MASK.astype(bool)), BLACK_AND_WHITE),
        (picture(255 * (1 - MASK)), {"classes": {"ice": 255, "lake": 0}}),
        (picture(255 * MASK, convert=lambda image: image.convert("RGBA")), BLACK_AND_WHITE),
        (picture(COLOURED), RED_LAKES),
        (paletted(MASK, [(0, 0, 255), (255, 0, 0)]), RED_LAKES),
        (paletted(MASK, [(0, 0, 0), (128, 0, 0)], transparency=0), {}),
        (paletted(1 - MASK, WHITE_FIRST), BLACK_AND_WHITE),
        (
            paletted(MASK, [(9, 9, 9), (255, 0, 0)], transparency=0),
            {"classes": {"ice": "transparent", "lake": "#ff0000"}},
        ),
        (INVERTED_PALETTE, BLACK_AND_WHITE | {"palette": "index"}),
        (
            picture(with_alpha(COLOURED, 1 - MASK)),
            {"classes": {"ice": "transparent", "lake": "#ff0000"}},
        ),
        (tiff(MASK.repeat(3, 0).repeat(3, 1), transform=GRID @ Affine.scale(1 / 3), nodata=0), {}),
        (tiff(np.pad(MASK, 5), transform=GRID @ Affine.translation(-5, -5)), {}),
        (tiff(MASK[::-1], transform=GRID @ Affine.translation(0, 24) @ Affine.scale(1, -1)), {}),
        # The southern UTM zone differs only by a false northing.
        (tiff(MASK, crs="EPSG:32745", transform=from_origin(4e5, 13e6, 10, 10)), {}),
    ],
)
def test_masks(read, mask, settings, monkeypatch):
    monkeypatch.setattr(rasters, "MOST_SOURCE_PIXELS", 2000)
    np.testing.assert_array_equal(read(tiff(IMAGE), mask, **settings).labels, MASK)


@pytest.mark.parametrize(
    "mask",
    [
        tiff(np.where(EDGE, np.nan, MASK).astype(np.float32)),
        tiff(MASK, change=lambda file: file.write_mask(~EDGE)),
        tiff(MASK[:, 3:], transform=GRID @ Affine.translation(3, 0)),
        picture(with_alpha(MASK, EDGE)),
    ],
)
def test_unlabelled_parts_of_a_mask_are_not_background(read, mask):
    np.testing.assert_array_equal(read(tiff(IMAGE), mask).labels, np.where(EDGE, IGNORED, MASK))


def polygons(suffix, boxes=((2, 4, 10, 20),), crs="EPSG:4326", fields=(), **options):
    """Boxes are top, left, bottom, right in the image's pixels."""

    def to_crs(points):
        world = np.array([GRID @ tuple(point) for point in points])
        return np.column_stack(transform(UTM["crs"], crs or UTM["crs"], *world.T))

    shapes = [
        shapely.transform(shapely.box(left, top, right, bottom), to_crs)
        for top, left, bottom, right in boxes
    ]
    columns = [np.array(values) for values in dict(fields).values()]

    def write(path):
        wkb, names = shapely.to_wkb(shapes), list(dict(fields))
        pyogrio.raw.write(path, wkb, columns, names, geometry_type="Polygon", crs=crs, **options)

    return saved(suffix, write)


@pytest.mark.parametrize(
    ("suffix", "crs"), [("gpkg", "EPSG:4326"), ("shp", "EPSG:3413"), ("geojson", "EPSG:4326")]
)
def test_polygons_in_another_crs(read, suffix, crs):
    np.testing.assert_array_equal(read(tiff(IMAGE), polygons(suffix, crs=crs)).labels, MASK)


@pytest.mark.parametrize("kinds", [["Lake", "ice"], [1, 0], [1.0, 0.0]])
def test_a_field_gives_the_class_and_a_later_class_wins(read, kinds):
    mask = polygons("gpkg", [(2, 4, 10, 20), (0, 3, 24, 32)], fields={"kind": kinds})
    found = read(tiff(IMAGE), mask, field="kind", outside="ignore")
    np.testing.assert_array_equal(found.labels, np.where(EDGE, IGNORED, MASK))


def test_polygons_across_the_antimeridian(folder):
    def cell(west):
        ring = [
            [west, -78.0],
            [west + 0.5, -78.0],
            [west + 0.5, -77.0],
            [west, -77.0],
            [west, -78.0],
        ]
        return {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [ring]}}

    # In Antarctic polar stereographic, longitude 180 runs along x = 0.
    ross = {"crs": "EPSG:3031", "transform": from_origin(-16e3, -135e4, 1000, 1000)}
    for name in "abc":
        folder.write(f"images/{name}.tif", IMAGE[0], **ross)
    features = {"type": "FeatureCollection", "features": [cell(179.5), cell(-180), cell(0)]}
    (folder.root / "shelf.geojson").write_text(json.dumps(features))
    # Half a degree is 11.9 km there.
    assert (
        folder.pixels(masks="shelf.geojson")["a"].labels[10].tolist()
        == [0] * 4 + [1] * 24 + [0] * 4
    )


def test_a_parallel_is_a_curve_on_a_polar_grid(folder):
    ring = [[-40, -89.9], [40, -89.9], [40, -89.0], [-40, -89.0], [-40, -89.9]]
    for name in "abc":
        folder.write(
            f"images/{name}.tif",
            IMAGE[0],
            crs="EPSG:3031",
            transform=from_origin(-16e3, 12e4, 1000, 1000),
        )
    (folder.root / "sector.geojson").write_text(
        json.dumps({"type": "Polygon", "coordinates": [ring]})
    )
    # 89 degrees south is 108.7 km from the pole; the chord between the corners passes at 83 km.
    assert folder.pixels(masks="sector.geojson")["a"].labels[:, 16].tolist() == [0] * 11 + [1] * 13


def test_snow_that_saturates_one_band_is_still_scored(read):
    image = np.minimum(IMAGE, 254)
    image[2, MASK == 0] = 255
    np.testing.assert_array_equal(read(tiff(image, nodata=255), tiff(MASK)).labels, MASK)


def test_an_edit_below_two_vrts_is_seen(folder, monkeypatch):
    monkeypatch.setattr("cryobench.datasets.inspection.SETTLED_AFTER_NS", 0)
    for name in folder.scenes("abc"):
        inner, outer = folder.root / f"masks/{name}.inner.vrt", folder.root / f"{name}.vrt"
        rasterio.shutil.copy(folder.root / f"masks/{name}.tif", inner, driver="VRT")
        outer.write_text(inner.read_text().replace(f">{name}.tif<", f">masks/{name}.inner.vrt<"))
    before = folder.manifest(masks="{stem}.vrt").version
    folder.write("masks/a.tif", np.eye(8, dtype=np.uint8))
    assert folder.manifest(masks="{stem}.vrt").version != before


def upside_down():
    exif = Image.Exif()
    exif[0x0112] = 3
    return exif


def huge(path):
    path.write_text(
        '<VRTDataset rasterXSize="900000" rasterYSize="900000">'
        '<VRTRasterBand dataType="Byte" band="1"/></VRTDataset>'
    )


@pytest.mark.filterwarnings("ignore:'crs' was not provided")
@pytest.mark.parametrize(
    ("image", "mask", "settings", "expected"),
    [
        (tiff(IMAGE), tiff(MASK), {"bands": ["TIR"]}, "3 bands that differ"),
        (tiff(np.where(EDGE, -9999.0, IMAGE)), tiff(MASK), {}, "Set `nodata: -9999.0`"),
        (
            tiff(IMAGE, change=lambda f: setattr(f, "descriptions", ("B2", "B3", "B8"))),
            tiff(MASK),
            {},
            "calls its band 1 'B2', where `bands` has red",
        ),
        (npy(IMAGE[:, :, :3]), npy(MASK[:, :3]), {}, "band axis is not clear"),
        (
            tiff(np.where(EDGE, -9999.0, IMAGE)),
            tiff(MASK),
            {"nodata": 0},
            "looks like a fill value",
        ),
        (tiff(np.where(EDGE, 65535, IMAGE.astype("u2"))), tiff(MASK), {}, "Set `nodata: 65535`"),
        (picture(IMAGE, "jpg", exif=upside_down()), picture(MASK), {}, "EXIF orientation"),
        (tiff(IMAGE), polygons("gpkg"), {"classes": {"lake": 1, "ice": 0}}, "polygons' class last"),
        (npy(np.array([{}])), npy(MASK), {}, "cannot be read as an array"),
        (saved("vrt", huge), tiff(MASK), {}, "The limits are 10,000,000,000 px"),
        (tiff(IMAGE), INVERTED_PALETTE, BLACK_AND_WHITE, "inverted or reordered palette"),
        (tiff(IMAGE), tiff(255 * MASK, photometric="miniswhite"), BLACK_AND_WHITE, "inverted"),
        (tiff(IMAGE), picture(COLOURED), {}, r'"#0000ff" \(640 px\), "#ff0000" \(128 px\)'),
        (
            tiff(IMAGE),
            picture(255 * MASK),
            {},
            r"these 3 masks holds undeclared mask values 255 \(384 px",
        ),
        (tiff(IMAGE), picture(with_alpha(MASK, 1 - MASK)), {}, "every labelled pixel is 'lake'"),
        (picture(IMAGE), polygons("gpkg"), {}, "is not georeferenced"),
        (tiff(IMAGE), polygons("shp", crs=None), {}, "has no coordinate system"),
        (tiff(IMAGE), polygons("geojson", crs=None), {}, "says that it is in degrees"),
        (
            tiff(IMAGE),
            polygons("gpkg", [(900, 900, 910, 910)]),
            {},
            "every labelled pixel is 'ice'",
        ),
        (
            tiff(IMAGE),
            polygons("gpkg", fields={"kind": ["pond"]}),
            {"field": "kind"},
            r"'pond' \(1\)",
        ),
        (
            tiff(IMAGE),
            polygons("gpkg", fields={"kind": [1]}),
            {"field": "knid"},
            "Did you mean 'kind'",
        ),
        (
            tiff(IMAGE),
            polygons("gpkg", fields={"kind": [0]}),
            {"field": "kind"},
            "Set `outside: ignore`",
        ),
        (tiff(IMAGE), polygons("gpkg"), {"layer": "lakes"}, "Valid layers: mask"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_fix(read, image, mask, settings, expected):
    with pytest.raises(DataError, match=expected):
        read(image, mask, **settings)


def test_stray_files_and_decomposed_accents(folder):
    folder.scenes(["névé", "b", "c"])
    decomposed = unicodedata.normalize("NFD", "névé")
    (folder.root / "masks/névé.tif").rename(folder.root / f"masks/{decomposed}.tif")
    for stray in (".DS_Store", "Thumbs.db", "b.tif.aux.xml", "notes.txt"):
        (folder.root / "images" / stray).write_text("<PAMDataset/>")
    manifest = folder.manifest(images="images/*")
    assert sorted(tile.name for tile in manifest.tiles) == ["b", "c", "névé"]
    assert manifest.findings == []


def test_undeclared_values_are_counted_over_a_whole_large_file(folder):
    mask = np.zeros((40, 2100), np.uint8)
    mask[0] = 7
    folder.scenes("abc", image=mask, mask=mask % 2)
    folder.write("masks/a.tif", mask)
    with pytest.raises(DataError, match=r"a.tif holds undeclared mask values 7 \(2,100 px\)"):
        folder.manifest()
