"""Landsat, Sentinel-2 and STAC products in their publishers' layouts, from known reflectances."""

import json
import math
import tarfile
import zipfile

import numpy as np
import rasterio
from rasterio.transform import from_origin

CRS, CORNER = "EPSG:32645", (5e5, 31e5)
COMMON = ("blue", "green", "red", "nir", "swir1", "swir2")
LANDSAT_NUMBERS = {"LE07": (1, 2, 3, 4, 5, 7), "LT05": (1, 2, 3, 4, 5, 7)} | dict.fromkeys(
    ("LC08", "LC09"), (2, 3, 4, 5, 6, 7)
)
SENTINEL_NAMES = ("B02", "B03", "B04", "B08", "B11", "B12")
SUN_ELEVATION = 30.0
# Values of QA_PIXEL, as in the U.S. Geological Survey's guide.
QA = {"fill": 1, "clear": 21824, "dilated": 21826, "cloud": 22280, "shadow": 23888, "snow": 30048}
LAND = np.array([0.60, 0.55, 0.50, 0.45, 0.20, 0.15])
LAKE = np.array([0.30, 0.20, 0.10, 0.04, 0.02, 0.01])


def lake_scene(seed=0, side=48):
    """Reflectances of (6, side, side), and the lake. Each is even over blocks of 2 x 2 px."""
    rng = np.random.default_rng(seed)
    rows, cols = np.indices((side // 2,) * 2)
    row, col = rng.uniform(0.3, 0.7, 2) * side / 2
    lake = np.hypot(rows - row, cols - col) < side / 8
    values = np.where(lake, LAKE[:, None, None], LAND[:, None, None])
    values = values * rng.uniform(0.95, 1.05, values.shape)
    return values.repeat(2, 1).repeat(2, 2), lake.repeat(2, 0).repeat(2, 1).astype(np.uint8)


def write_band(path, values, metres=30, corner=CORNER, names=(), **profile):
    path.parent.mkdir(parents=True, exist_ok=True)
    values = values.reshape(-1, *values.shape[-2:])
    if path.suffix == ".jp2":
        profile |= {"driver": "JP2OpenJPEG", "reversible": True, "quality": 100}
    place = {"crs": CRS, "transform": from_origin(*corner, metres, metres), "driver": "GTiff"}
    size = dict(zip(("count", "height", "width"), values.shape, strict=True))
    with rasterio.open(path, "w", dtype=values.dtype, **(place | size | profile)) as file:
        file.write(values)
        if names:
            file.descriptions = names
    return path


def counts(values):
    """NaN is fill."""
    return np.nan_to_num(np.round(values)).astype(np.uint16)


def landsat_id(sensor="LC08", level=2, row=40, day="20200815"):
    return f"{sensor}_{'L2SP' if level == 2 else 'L1TP'}_1400{row}_{day}_20210101_02_T1"


def write_landsat(folder, identity, reflectance, qa="clear", mtl="txt", bands=COMMON):
    """`qa` is a name in QA, an array, or None for no such band."""
    numbers, is_surface = LANDSAT_NUMBERS[identity[:4]], identity[6] == "2"
    for name, number, plane in zip(COMMON, numbers, reflectance, strict=True):
        at_the_top = (plane * math.sin(math.radians(SUN_ELEVATION)) + 0.1) / 2e-5
        stored = counts((plane + 0.2) / 2.75e-5 if is_surface else at_the_top)
        if name in bands:
            write_band(folder / f"{identity}_{'SR_' * is_surface}B{number}.TIF", stored)
    if qa is not None:
        flags = np.full(reflectance.shape[1:], QA[qa]) if isinstance(qa, str) else qa
        write_band(folder / f"{identity}_QA_PIXEL.TIF", flags.astype(np.uint16))

    def rescaling(scale, offset):
        pairs = (("MULT", scale), ("ADD", offset))
        return {f"REFLECTANCE_{key}_BAND_{n}": str(v) for key, v in pairs for n in numbers}

    groups = {"IMAGE_ATTRIBUTES": {"SUN_ELEVATION": str(SUN_ELEVATION)}}
    if is_surface:
        groups["LEVEL2_SURFACE_REFLECTANCE_PARAMETERS"] = rescaling(2.75e-5, -0.2)
    groups["LEVEL1_RADIOMETRIC_RESCALING"] = rescaling(2e-5, -0.1)
    if mtl:
        (folder / f"{identity}_MTL.{mtl}").write_text(_mtl(groups, mtl))
    (folder / f"{identity}_ANG.txt").write_text("GROUP = FILE_HEADER")
    return folder


def _mtl(groups, ending):
    if ending == "json":
        return json.dumps({"LANDSAT_METADATA_FILE": groups})
    group, entry = {
        "txt": ("GROUP = {0}\n{1}END_GROUP = {0}\n", "  {0} = {1}\n"),
        "xml": ("<{0}>{1}</{0}>", "<{0}>{1}</{0}>"),
    }[ending]
    inner = (group.format(n, "".join(map(entry.format, g, g.values()))) for n, g in groups.items())
    return group.format("LANDSAT_METADATA_FILE", "".join(inner))


def write_safe(folder, reflectance, level=2, baseline="05.00", scl=4, offsets=None):
    """The infrared bands past nir are at 20 m, and Level 2A has wrong copies of the rest there.

    `offsets` are by band_id.
    """
    kind = "MSIL2A" if level == 2 else "MSIL1C"
    name = f"S2A_{kind}_20220815T050000_N{baseline.replace('.', '')}_R019_T45RVL_20220815T090000"
    safe, listed = folder / f"{name}.SAFE", []
    offsets = offsets or [-1000 * (baseline >= "04.00")] * 13

    def add(band, metres, values):
        ending = f"R{metres}m/T45RVL_{band}_{metres}m" if level == 2 else f"T45RVL_{band}"
        listed.append(f"GRANULE/L_T45RVL/IMG_DATA/{ending}")
        write_band(safe / f"{listed[-1]}.jp2", values, metres)

    for band, index, plane in zip(SENTINEL_NAMES, (1, 2, 3, 7, 11, 12), reflectance, strict=True):
        stored = counts(plane * 10_000 - offsets[index])
        if index > 7 or level == 2:
            add(band, 20, stored[::2, ::2] if index > 7 else stored[::2, ::2] // 2)
        if index <= 7:
            add(band, 10, stored)
    if level == 2 and scl is not None:
        add("SCL", 20, np.full(reflectance[0, ::2, ::2].shape, scl, np.uint8))
    prefix, tag = ("BOA_", "BOA_ADD_OFFSET") if level == 2 else ("", "RADIO_ADD_OFFSET")
    (safe / f"MTD_{kind}.xml").write_text(
        f'<n1:Product xmlns:n1="urn:test"><PRODUCT_URI>{safe.name}</PRODUCT_URI>'
        "<PRODUCT_START_TIME>2022-08-15T05:00:00.024Z</PRODUCT_START_TIME>"
        f"<PROCESSING_BASELINE>{baseline}</PROCESSING_BASELINE>"
        f"<{prefix}QUANTIFICATION_VALUE>10000</{prefix}QUANTIFICATION_VALUE>"
        + "".join(f"<IMAGE_FILE>{path}</IMAGE_FILE>" for path in listed)
        + "".join(f'<{tag} band_id="{n}">{v}</{tag}>' for n, v in enumerate(offsets) if v)
        + "</n1:Product>"
    )
    return safe


def archive(folder, target):
    """As the publishers pack them: a zip holds the folder, and a tar holds its files."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.suffix == ".zip":
        with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as zipped:
            for path in files:
                zipped.write(path, path.relative_to(folder.parent))
    else:
        with tarfile.open(target, "w:gz" if target.suffix == ".gz" else "w") as tar:
            for path in files:
                tar.add(path, f"./{path.relative_to(folder)}")
    return target


def write_item(folder, name, reflectance, added=1000, scaling=None, scl=4, **properties):
    """A Sentinel-2 item as Earth Search lays it out, whose files hold `added` too much."""
    scaling = {"scale": 1e-4, "offset": -0.1} if scaling is None else scaling
    keys, assets = ("blue", "green", "red", "nir", "swir16", "swir22"), {}
    for key, band, plane in zip(keys, SENTINEL_NAMES, reflectance, strict=True):
        write_band(folder / name / f"{band}.tif", counts(plane * 1e4 + added), 10, driver="COG")
        assets[key] = {
            "href": f"{name}/{band}.tif",
            "eo:bands": [{"name": band, "common_name": key}],
            "raster:bands": [{"nodata": 0, **scaling}],
        }
    classes = np.full(reflectance[0, ::2, ::2].shape, scl, np.uint8)
    write_band(folder / name / "SCL.tif", classes, 20, driver="COG")
    assets["scl"] = {"href": f"{name}/SCL.tif"}
    assets["visual"] = {"href": "absent.tif", "eo:bands": [{"name": "B04"}], "roles": ["visual"]}
    item = {"type": "Feature", "stac_version": "1.0.0", "id": name, "geometry": None, "links": []}
    known = {"datetime": "2022-08-15T05:00:00Z", "platform": "sentinel-2a"}
    item |= {"properties": known | properties, "assets": assets}
    (folder / f"{name}.json").write_text(json.dumps(item))
    return folder / f"{name}.json"


def hyp3_id(scale="p", day=15):
    return f"S1A_IW_202008{day}T121500_DVP_RTC30_G_g{scale}uned_1A2B"


def backscatter(seed=0):
    """Linear power in VV and VH, and the lake."""
    reflectance, lake = lake_scene(seed)
    return (reflectance[3:5] ** 2 / 2).astype(np.float32), lake


def write_hyp3(folder, name, power, layover=None):
    """In the units that its name gives, with all that ASF delivers."""
    stored = {"p": power, "a": np.sqrt(power), "d": 10 * np.log10(power)}[name[-10]]
    for band, plane in zip(("VV", "VH"), stored, strict=True):
        write_band(folder / f"{name}_{band}.tif", plane)
    ones = np.ones(power.shape[1:], np.uint8)
    write_band(folder / f"{name}_ls_map.tif", ones if layover is None else layover, nodata=0)
    for part in ("dem", "inc_map", "area", "rgb"):
        write_band(folder / f"{name}_{part}.tif", ones)
    rest = ".README.md.txt .log .kmz .png .png.aux.xml _rgb.png _VV.tif.xml _shape.shp _shape.dbf"
    return _with_companions(folder, name, rest)


def write_hls(folder, name, reflectance, fmask=64):
    bands = "B02 B03 B04 B05 B06 B07" if ".L30." in name else "B02 B03 B04 B08 B11 B12"
    for band, plane in zip(bands.split(), reflectance, strict=True):
        stored = np.nan_to_num(np.round(plane * 1e4), nan=-9999).astype(np.int16)
        with rasterio.open(write_band(folder / f"{name}.{band}.tif", stored), "r+") as file:
            file.scales = [1e-4]
    flags = np.full(reflectance.shape[1:], fmask, np.uint8)
    write_band(folder / f"{name}.Fmask.tif", flags, nodata=255)
    return _with_companions(folder, name, ".jpg .cmr.xml _stac.json .SZA.tif .B04.tif.aux.xml")


def write_planet(folder, name, stored, kind="AnalyticMS_SR", cloud=False):
    """`cloud` is where its mask has that."""
    mask = np.zeros((8, *stored.shape[1:]), np.uint8)
    mask[0], mask[5], mask[6] = np.logical_not(cloud), cloud, 90
    write_band(folder / f"{name}_3B_udm2_clip.tif", mask, 3)
    _with_companions(folder, name, "_metadata.json")
    return write_band(folder / f"{name}_3B_{kind}_clip.tif", counts(stored), 3)


def _with_companions(folder, name, endings):
    for ending in endings.split():
        (folder / f"{name}{ending}").write_text("<none/>")
    return folder
