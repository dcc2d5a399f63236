"""What a user might write in place of each command, with the usual libraries and their defaults.

python plain.py COMMAND, in a folder that commands.py has filled. Each imports only what it needs.
None checks or records as much as cryobench does.
"""

import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

OUT = Path("plain")
SPLITS, CLASSES = ("train", "val", "test"), 2
BATCH, CROP, TILE, DRAWS = 4, 128, 512, 10_000
BOUNDS: dict[Path, Any] = {}


def _pairs(split: str) -> Iterator[tuple[Path, Any, Any]]:
    import rasterio

    for path in sorted(Path(split, "images").glob("*.tif")):
        with rasterio.open(path) as image, rasterio.open(Path(split, "masks", path.name)) as mask:
            if (image.shape, image.transform, image.crs) != (mask.shape, mask.transform, mask.crs):
                raise ValueError(path)
            BOUNDS[path] = image.bounds
            yield path, image.read(), mask.read(1)


def _network(is_trained: bool = True) -> Any:
    import segmentation_models_pytorch as smp
    import torch

    weights, widths = None if is_trained else True, (128, 64, 32, 16, 16)
    network = smp.Unet("tu-resnet18.a1_in1k", 5, weights, decoder_channels=widths, classes=CLASSES)
    if is_trained:
        network.eval().load_state_dict(torch.load(OUT / "model.pt"))
    return network


def _standardised(images: Any) -> Any:
    import torch

    mean, std = torch.tensor(json.loads((OUT / "moments.json").read_text()))[..., None, None]
    return (torch.from_numpy(images).float() - mean) / std


def _logits(images: Any) -> Any:
    import torch

    network = _network()
    with torch.no_grad():
        return torch.cat([network(_standardised(image[None])) for image in images])


def _tiles() -> Iterator[tuple[Any, Any]]:
    import rasterio
    import torch
    from rasterio.windows import Window

    network = _network()
    with rasterio.open("scene.tif") as scene, torch.no_grad():
        for row in range(0, scene.height, TILE):
            for col in range(0, scene.width, TILE):
                window = Window(col, row, TILE, TILE).crop(*scene.shape)
                tile = _standardised(scene.read(window=window))[None]
                padded = torch.nn.functional.pad(
                    tile, (0, -window.width % 32, 0, -window.height % 32)
                )
                yield window, network(padded)[0, :, : window.height, : window.width]


def _report(counts: Any) -> None:
    import matplotlib.pyplot as plt
    import numpy as np
    import pandas as pd

    draws = np.random.default_rng(0).integers(len(counts), size=(DRAWS, len(counts)))
    totals = np.array([counts[draw].sum(0) for draw in draws])
    hits = totals.diagonal(axis1=1, axis2=2)
    miou = (hits / (totals.sum(1) + totals.sum(2) - hits)).mean(1)
    table = pd.DataFrame([np.percentile(miou, [50, 2.5, 97.5])], columns=["miou", "low", "high"])
    table.to_csv(OUT / "results.csv")
    images, masks = np.load(OUT / "test.images.npy", "r"), np.load(OUT / "test.masks.npy", "r")
    figure, axes = plt.subplots(3, 3)
    for at, row in enumerate(axes):
        row[0].imshow(images[at].transpose(1, 2, 0))
        row[1].imshow(masks[at])
        row[2].imshow(counts[at])
    figure.savefig(OUT / "examples.png")
    table.plot.bar().figure.savefig(OUT / "scores.png")
    (OUT / "report.html").write_text(table.to_html() + "<img src=scores.png><img src=examples.png>")


def _counts(truth: Any, found: Any) -> Any:
    import numpy as np

    pairs = truth.ravel() * CLASSES + found.ravel()
    return np.bincount(pairs, minlength=CLASSES**2).reshape(CLASSES, CLASSES)


def audit() -> None:
    """An ingest that also looks for copies and overlaps between splits, and for shifted labels."""
    import numpy as np
    import shapely
    from scipy.fft import irfft2, rfft2
    from scipy.ndimage import gaussian_gradient_magnitude, morphological_gradient

    seen: dict[int, str] = {}
    fits: list[Any] = []

    def check(path: Path, image: Any, mask: Any) -> None:
        turned = (np.rot90(own, n) for own in (image[0], image[0].T) for n in range(4))
        if (
            seen.setdefault(min(hash(own.tobytes()) for own in turned), path.parts[0])
            != path.parts[0]
        ):
            print(path, "is a copy")
        if len(fits) < 256:
            edges = gaussian_gradient_magnitude(image.mean(0, np.float32), 1)
            outline = morphological_gradient(mask, 2).astype(np.float32)
            fits.append(irfft2(rfft2(edges - edges.mean()) * rfft2(outline).conj()))

    ingest(check)
    outlines = [shapely.box(*bounds) for bounds in BOUNDS.values()]
    pairs = np.array([path.parts[0] for path in BOUNDS])[
        shapely.STRtree(outlines).query(outlines, "intersects")
    ]
    print((pairs[0] != pairs[1]).sum(), [np.argmax(own) for own in (sum(fits), *fits)])


def ingest(check: Callable[[Path, Any, Any], None] = lambda *_: None) -> None:
    import hashlib

    import numpy as np

    found = {}
    for path, image, mask in (pair for split in SPLITS for pair in _pairs(split)):
        ranges = image.min(axis=(1, 2)).tolist(), image.max(axis=(1, 2)).tolist()
        digest = hashlib.sha256(image.tobytes() + mask.tobytes()).hexdigest()
        found[digest] = str(path), ranges, np.bincount(mask.ravel()).tolist()
        check(path, image, mask)
    (OUT / "manifest.json").write_text(json.dumps(found))


def patch() -> None:
    import numpy as np

    for split in SPLITS:
        _, images, masks = map(np.array, zip(*_pairs(split), strict=True))
        np.save(OUT / f"{split}.images.npy", images)
        np.save(OUT / f"{split}.masks.npy", masks)
        if split == "train":
            moments = images.mean(axis=(0, 2, 3)).tolist(), images.std(axis=(0, 2, 3)).tolist()
            (OUT / "moments.json").write_text(json.dumps(moments))


def train() -> None:
    import numpy as np
    import segmentation_models_pytorch as smp
    import torch

    steps = json.loads(Path("params.yaml").read_text())["train"]["steps"]
    images, masks = np.load(OUT / "train.images.npy"), np.load(OUT / "train.masks.npy")
    network, rng, dice = (
        _network(False),
        np.random.default_rng(0),
        smp.losses.DiceLoss("multiclass"),
    )
    optimiser = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-3, total_steps=steps)
    for _ in range(steps):
        row, col = rng.integers(masks.shape[1] - CROP, size=2)
        at = rng.integers(len(images), size=BATCH), ..., *np.s_[row : row + CROP, col : col + CROP]
        turns = int(rng.integers(4)), (-2, -1)
        logits = network(_standardised(images[at]).rot90(*turns) * rng.uniform(0.8, 1.2))
        truth = torch.from_numpy(masks[at]).long().rot90(*turns).contiguous()
        optimiser.zero_grad()
        (
            torch.nn.functional.cross_entropy(logits, truth) + dice(logits.contiguous(), truth)
        ).backward()
        optimiser.step()
        schedule.step()
    torch.save(network.state_dict(), OUT / "model.pt")
    found = _logits(np.load(OUT / "val.images.npy")).max(1).indices.numpy()
    print(_counts(np.load(OUT / "val.masks.npy"), found))


def evaluate() -> None:
    import numpy as np

    found = _logits(np.load(OUT / "test.images.npy")).max(1).indices.numpy().astype(np.uint8)
    np.savez_compressed(OUT / "masks.npz", found)
    np.save(OUT / "counts.npy", list(map(_counts, np.load(OUT / "test.masks.npy"), found)))


def aggregate() -> None:
    import numpy as np

    _report(np.load(OUT / "counts.npy"))


def run() -> None:
    for stage in (ingest, patch, train, evaluate, aggregate):
        stage()


def score() -> None:
    import numpy as np
    import rasterio

    counts = []
    for path, _, mask in _pairs("test"):
        with rasterio.open(Path("theirs", path.name)) as file:
            counts.append(_counts(mask, file.read(1)))
    _report(np.array(counts))


def export() -> None:
    """With a temperature from validation, and the calibration error on test."""
    import shutil

    import numpy as np
    import torch
    from scipy.optimize import minimize_scalar

    def sampled(split: str) -> tuple[Any, Any]:
        images, masks = (np.load(OUT / f"{split}.{part}.npy")[:64] for part in ("images", "masks"))
        return _logits(images)[..., ::4, ::4], torch.from_numpy(masks[:, ::4, ::4]).long()

    (logits, truth), loss = sampled("val"), torch.nn.functional.cross_entropy
    fit = minimize_scalar(lambda t: loss(logits / t, truth).item(), bounds=(0.1, 10))
    logits, truth = sampled("test")
    chance, found = (logits / fit.x).softmax(1).max(1)
    print(fit.x, (chance - (found == truth).float()).mean())
    shutil.copy(OUT / "model.pt", OUT / "exported.pt")


def predict() -> None:
    import rasterio

    with rasterio.open("scene.tif") as scene:
        profile = scene.profile | {"count": 1, "compress": "deflate"}
    with rasterio.open(OUT / "map.tif", "w", **profile) as file:
        for window, logits in _tiles():
            file.write(logits.max(0).indices.byte().numpy(), 1, window=window)


def suggest() -> None:
    import geopandas as gpd
    import rasterio

    found = []
    for window, logits in _tiles():
        least = logits.softmax(0).amax(0).flatten().topk(5, largest=False)
        for chance, at in zip(least.values.tolist(), least.indices.tolist(), strict=True):
            found.append(
                (chance, window.row_off + at // window.width, window.col_off + at % window.width)
            )
    _, rows, cols = zip(*sorted(found)[:50], strict=True)
    with rasterio.open("scene.tif") as scene:
        points = gpd.points_from_xy(*scene.xy(rows, cols))
        gpd.GeoDataFrame(geometry=points, crs=scene.crs).to_file(OUT / "next.gpkg")


def sample() -> None:
    import geopandas as gpd
    import numpy as np
    import rasterio

    with rasterio.open("maps/scene.tif") as file:
        classes, rng = file.read(1), np.random.default_rng(0)
        drawn = [rng.choice(np.flatnonzero(classes == n), 150, False) for n in range(CLASSES)]
        points = gpd.points_from_xy(*file.xy(*np.divmod(np.concatenate(drawn), file.width)))
        gpd.GeoDataFrame(geometry=points, crs=file.crs).to_file(OUT / "points.gpkg")


def assess() -> None:
    import geopandas as gpd
    import numpy as np
    import pandas as pd
    import rasterio

    points = gpd.read_file("points.gpkg").get_coordinates().to_numpy()
    with rasterio.open("maps/scene.tif") as file, rasterio.open("truth.tif") as reference:
        km2 = np.bincount(file.read(1).ravel()) * np.prod(file.res) / 1e6
        counts = _counts(*(np.array(list(own.sample(points))) for own in (file, reference)))
    shares = counts / (drawn := counts.sum(1, keepdims=True))
    margin = 1.96 * np.sqrt(km2**2 @ (shares * (1 - shares) / (drawn - 1)))
    pd.DataFrame({"km2": km2 @ shares, "margin": margin}).to_csv(OUT / "assessment.csv")


def series() -> None:
    import geopandas as gpd
    import matplotlib.pyplot as plt
    import numpy as np
    import pandas as pd
    import rasterio
    from rasterio.features import rasterize
    from scipy.stats import theilslopes

    zones, areas, maps = gpd.read_file("zones.gpkg"), {}, list[Any]()
    for path in sorted(Path("dated").glob("lakes_????????.tif")):
        with rasterio.open(path) as file:
            if not maps:
                shapes = zip(zones.geometry, zones.index + 1, strict=True)
                numbers = rasterize(shapes, file.shape, transform=file.transform, dtype="uint16")
            maps = [*maps[:1], file.read(1)]
            pixels = np.bincount(numbers[maps[-1] == 1], minlength=len(zones) + 1)[1:]
            areas[int(path.stem[-8:-4])] = pixels * np.prod(file.res) / 1e6
    table = pd.DataFrame(areas, zones["name"]).T
    table.to_csv(OUT / "series.csv")
    table.apply(lambda own: tuple(theilslopes(own, table.index))).to_csv(OUT / "trends.csv")
    table.plot(legend=False).figure.savefig(OUT / "series.png")
    plt.figure().gca().imshow(2 * maps[0] + maps[1], interpolation="nearest")
    plt.savefig(OUT / "change.png")


if __name__ == "__main__":
    OUT.mkdir(exist_ok=True)
    globals()[sys.argv[1]]()
