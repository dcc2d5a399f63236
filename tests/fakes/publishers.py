"""Small synthetic datasets in the publishers' layouts and in the authors' converted ones.

Each writer returns the image and class indices that a reader must find in every test sample.
"""

import h5netcdf
import numpy as np
from PIL import Image
from rasterio.transform import from_origin

from cryobench.datasets.synthetic import write_raster

COUNTS = {"train": 4, "val": 1, "test": 2}


def _scenes(bands, classes, dtype, counts=COUNTS, shape=(40, 48)):
    rng = np.random.default_rng(bands)
    splits = [split for split, number in counts.items() for _ in range(number)]
    for index, split in enumerate(splits):
        image = rng.random((bands, *shape)) * (255 if dtype == np.uint8 else 1)
        yield index, split, image.astype(dtype), rng.integers(0, classes, shape, np.uint8)


def _png(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.squeeze(np.moveaxis(values, 0, -1)) if values.ndim == 3 else values).save(
        path
    )


def gsdd(folder):
    expected = {}
    for index, split, image, mask in _scenes(10, 2, np.float32):
        # The authors pair these by position, so their names need not be equal.
        write_raster(folder / f"GSDD/{split}/image/img_{index}.tif", image, nodata=0)
        write_raster(folder / f"GSDD/{split}/mask/label_{index}.tif", mask[None], nodata=0)
        expected[split, f"img_{index}"] = image, mask
    return expected


def glid_authors(folder):
    expected = {}
    for index, split, image, mask in _scenes(3, 2, np.uint8):
        _png(folder / f"GLID/{split}/images/{index}.png", image)
        _png(folder / f"GLID/{split}/masks/{index}.png", mask)
        expected[split, str(index)] = image, mask
    return expected


def glid_publisher(folder):
    expected = {}
    for index, split, image, mask in _scenes(3, 2, np.uint8, {"train": 10, "test": 2}):
        part, name = "GLID" if split == "train" else "val", str(index % 10)
        _png(folder / f"{part}/images/{name}.png", image)
        _png(folder / f"{part}/labels/{name}.png", 255 * mask)
        expected[split, name] = image, mask
    return expected


def _glb(folder, images, masks):
    expected = {}
    for index, split, image, mask in _scenes(11, 2, np.float32):
        # The last test chip is from the scene of the first training chip.
        name = f"NA_S2B_21WXV_2020071{index % 6}_1_L2A_{index}"
        place = {"crs": "EPSG:32621", "transform": from_origin(6e5 + 1000 * index, 79e5, 10, 10)}
        write_raster(folder / images.format(split) / f"{name}.tif", image, **place)
        write_raster(folder / masks.format(split) / f"{name}.tif", mask[None], **place)
        expected[split, name] = image, mask
    return expected


def glb_authors(folder):
    expected = _glb(folder, "GLB/{}/images", "GLB/{}/masks")
    (folder / "GLB/train/global_stats.json").write_text("{}")
    return expected


def glb_publisher(folder):
    return _glb(folder, "Glacial_Lake_Bench/img_dir/{}", "Glacial_Lake_Bench/ann_dir/{}")


def _sea_ice(counts):
    for index, split, image, mask in _scenes(3, 6, np.float32, counts, shape=(40, 600)):
        mask[:5], image[:, 20, 20] = 255, np.nan
        yield f"202001{index + 10}T101010_{('dmi', 'cis')[index % 2]}_prep", split, image, mask


def sicd_publisher(folder):
    def write(path, **variables):
        path.parent.mkdir(parents=True, exist_ok=True)
        with h5netcdf.File(path, "w") as file:
            file.dimensions = {"sar_lines": 40, "sar_samples": 600}
            for name, values in variables.items():
                file.create_variable(name, ("sar_lines", "sar_samples"), data=values)

    expected = {}
    for name, split, image, mask in _sea_ice({"train": 5, "test": 2}):
        radar = {
            "sar_incidenceangle": image[2],
            "nersc_sar_secondary": image[1],
            "nersc_sar_primary": image[0],
        }
        charts = {"SIC": mask // 2, "SOD": mask, "FLOE": mask // 3}
        write(folder / split / f"{name}.nc", **radar, **(charts if split == "train" else {}))
        if split == "test":
            write(folder / split / f"{name}_reference.nc", **charts)
        expected[split, name] = np.nan_to_num(image), mask
    return expected


def sicd_authors(folder):
    expected = {}
    for name, split, image, mask in _sea_ice(COUNTS):
        write_raster(folder / f"{split}/images/{name}.tif", image)
        write_raster(folder / f"{split}/masks/{name}.tif", mask[None])
        expected[split, name] = np.nan_to_num(image), mask
    return expected


def _fronts(counts):
    for index, split, image, mask in _scenes(1, 4, np.uint8, counts, shape=(1100, 36)):
        glacier = "COL" if split == "test" else "Crane"
        yield f"{glacier}_2002-11-{index + 10}_ERS_20_2_061", split, image, mask


def caffe_publisher(folder):
    expected, base = {}, folder / "data_raw"
    (base / "bounding_boxes").mkdir(parents=True)
    for name, split, image, mask in _fronts({"train": 5, "test": 2}):
        front = np.zeros(mask.shape, np.uint8)
        front[7, 3:6] = 255
        _png(base / f"sar_images/{split}/{name}.png", image)
        _png(base / f"zones/{split}/{name}_zones.png", np.array([0, 64, 127, 254], np.uint8)[mask])
        _png(base / f"fronts/{split}/{name}_front.png", front)
        corners = "x,y\n-3.2,900.5\n-3.2,1.5\n40,1.5\n40,900.5\n"
        (base / f"bounding_boxes/{name}_front_extent_coord.txt").write_text(corners)
        expected[split, name] = image, mask
    return expected


def caffe_authors(folder):
    expected = {}
    for name, split, image, mask in _fronts(COUNTS):
        _png(folder / f"images/{split}/{name}.png", image)
        _png(folder / f"labels/{split}/{name}_zones.png", mask)
        expected[split, name] = image, mask
    return expected


def shelf_bench_authors(folder):
    expected = {}
    for index, split, image, mask in _scenes(1, 2, np.uint8):
        name = f"ENV_2008082{min(index, 5)}_VV_074349__214_181_{index}_1792_2304"
        _png(folder / f"{split}/images/{name}.png", image)
        _png(folder / f"{split}/masks/{name}.png", 255 * mask)
        expected[split, name] = image, mask
    return expected


def shelf_bench_publisher(folder):
    """Scenes of 300 x 200 px: a first patch that is kept, and a second that is mostly padding."""
    expected, rng = {}, np.random.default_rng(0)
    sensors = {
        "Sentinel-1": ("S1A", "test_s1"),
        "ERS": ("ERS", "test_ERS"),
        "Envisat": ("ENV", "test_envisat"),
    }
    for sensor, (code, test_folder) in sensors.items():
        for index, split in enumerate(["train", "train", "test"]):
            # Only 10, 20 and 50 dB occur, so the stretch gives 0, a quarter of 255, and 255.
            level, mask = rng.integers(0, 3, (300, 200)), rng.integers(0, 2, (300, 200), np.uint8)
            power = np.array([1e1, 1e2, 1e5], np.float32)[level]
            place = folder / sensor / (test_folder if split == "test" else "")
            name = f"{code}_2008082{index}_VV_074349"
            write_raster(place / f"scenes/{name}.tif", np.stack([power, 0 * power]))
            write_raster(place / f"masks/{name}.tif", 255 * mask[None])
            grey = np.array([0, 63, 255], np.uint8)[level]
            image, labels = (np.pad(values[:256], [(0, 0), (0, 56)]) for values in (grey, mask))
            expected[split, name] = image[None], labels
    return expected
