"""What `recipe: best` makes of a few points, and how many of them `suggest` saves.

python benchmarks/few_labels.py DATA WORK

The labeller is simulated: the true masks of the training scenes answer for her. The study never
sees the test scenes, whose maps are scored here. Each score is added to WORK/few_labels.csv as it
is found, and is not found again, so delete WORK after a change to the product.
"""

import argparse
import csv
import json
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import pairwise, product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyogrio
import rasterio
import shapely
import torch
from affine import Affine
from held_out_places import CUTS, SETS, write_cut
from rasterio.errors import NotGeoreferencedWarning
from sklearn.ensemble import RandomForestClassifier

import cryobench
from cryobench.cli.output import print_table
from cryobench.core.labels import IGNORED
from cryobench.metrics.confusion import confusion, scores
from cryobench.models.encoders.families.pixels import LocalStatistics

FOR_A_CLASS, TO_START, ROUNDS, TO_MATCH, MANY = 50, 10, (50, 100, 150, 200, 350, 500), 400, 500
# The column `best` of benchmarks/accuracy.py, for cuts a and b.
WITH_ALL_LABELS = {
    "ponds": (71.2, 77.7),
    "caffe": (48.6, 68.7),
    "everest": (66.0, 75.1),
    "lakes": (91.5, 91.6),
    "debris": (84.1, 71.9),
    "slumps": (56.0, 55.0),
}
# Points need a map, and these scenes have lost theirs. They are laid in a row, well apart.
CRS, METRES, APART = "EPSG:6932", 10, 3000
COLUMNS = "set", "cut", "draw", "labels", "miou", "on_edges", "seconds"


class Scene(NamedTuple):
    path: Path
    image: np.ndarray
    labels: np.ndarray


class Cut:
    """One set's scenes. A point is a training scene's number, a row and a column."""

    def __init__(self, name: str, cut: str, data: Path, work: Path) -> None:
        self.folder = (work / f"{name}-{cut}").resolve()
        self.declaration = write_cut(name, cut, data, self.folder)
        self.classes = list(self.declaration["classes"])
        self.train, self.test = (list(self._scenes(split)) for split in ("train", "test"))
        self._labels = np.concatenate([scene.labels.ravel() for scene in self.train])

    def _scenes(self, split: str) -> Iterator[Scene]:
        for number, path in enumerate(sorted(self.folder.glob(f"{split}/images/*.tif"))):
            with rasterio.open(path, "r+") as file:
                if not file.crs:
                    file.crs = CRS
                    file.transform = Affine(METRES, 0, number * APART * METRES, 0, -METRES, 0)
                image = file.read()
            with rasterio.open(self.folder / split / "masks" / path.name) as file:
                mask = file.read(1)
            labels = np.full(mask.shape, IGNORED, np.uint8)
            for index, code in enumerate(self.declaration["classes"].values()):
                labels[mask == code] = index
            if self.declaration.get("nodata") == 0:
                labels[(image == 0).all(axis=0)] = IGNORED
            yield Scene(path, image, labels)

    def in_each_class(self, number: int, rng: np.random.Generator) -> np.ndarray:
        each = (np.flatnonzero(self._labels == index) for index in range(len(self.classes)))
        return self._points(np.concatenate([rng.choice(own, number, False) for own in each]))

    def anywhere(self, number: int, rng: np.random.Generator) -> np.ndarray:
        """A draw that misses a class is made again, since no model could be trained on it."""
        while True:
            drawn = rng.choice(np.flatnonzero(self._labels != IGNORED), number, False)
            if len(np.unique(self._labels[drawn])) == len(self.classes):
                return self._points(drawn)

    def _points(self, flat: np.ndarray) -> np.ndarray:
        starts = np.cumsum([0, *(scene.labels.size for scene in self.train)])
        numbers = np.searchsorted(starts, flat, "right") - 1
        widths = np.array([scene.labels.shape[1] for scene in self.train])[numbers]
        return np.column_stack([numbers, *np.divmod(flat - starts[numbers], widths)])

    def answers(self, points: np.ndarray) -> np.ndarray:
        return np.array([self.train[number].labels[row, col] for number, row, col in points])

    def on_edges(self, points: np.ndarray) -> float:
        """The share that has another class among its eight neighbours, in per cent."""
        near = (
            self.train[n].labels[max(r - 1, 0) : r + 2, max(c - 1, 0) : c + 2] for n, r, c in points
        )
        return 100 * np.mean([len(np.unique(own[own != IGNORED])) > 1 for own in near])

    def write(self, path: Path, points: np.ndarray) -> Path:
        numbers, rows, cols = points.T
        places = shapely.points((numbers * APART + cols + 0.5) * METRES, -(rows + 0.5) * METRES)
        names = np.array(
            [dict(enumerate(self.classes)).get(n) for n in self.answers(points)], object
        )
        path.unlink(missing_ok=True)
        wkb = shapely.to_wkb(places)
        pyogrio.raw.write(path, wkb, [names], ["class"], geometry_type="Point", crs=CRS)
        return path

    def model(self, masks: list[Path]) -> cryobench.Model:
        own = self.declaration | {"images": "train/images/*.tif", "masks": list(map(str, masks))}
        settings = {"recipe": "best", "device": "cpu", "datasets": {"own": own}}
        (params := self.folder / "params.yaml").write_text(
            json.dumps(settings | {"grid": {"datasets": ["own"]}})
        )
        cryobench.run(params)
        # By force, since a poor model counts too.
        folder = cryobench.export(params, "own", self.folder / "model", force=True)
        return cryobench.load_model(folder, "cpu")

    def miou(self, classes_of: Callable[[Scene], np.ndarray]) -> float:
        counts = (confusion(own.labels, classes_of(own), len(self.classes)) for own in self.test)
        return scores(sum(counts)).miou

    def score(self, model: cryobench.Model) -> float:
        return self.miou(lambda own: model.predict(own.path, model.bands, force=True))

    def forest(self, points: np.ndarray) -> float:
        """The short script that a user might write instead."""

        def statistics(scene: Scene) -> np.ndarray:
            [[found]] = LocalStatistics((1, 4, 12))(torch.tensor(scene.image[None].astype(float)))
            return found.permute(1, 2, 0).numpy()

        points = points[np.argsort(points[:, 0], kind="stable")]
        features = [
            statistics(self.train[number])[*points[points[:, 0] == number, 1:].T]
            for number in np.unique(points[:, 0])
        ]
        forest = RandomForestClassifier(random_state=0).fit(
            np.vstack(features), self.answers(points)
        )
        return self.miou(
            lambda own: forest.predict(np.concatenate(statistics(own))).reshape(own.labels.shape)
        )


def points_in(path: Path) -> np.ndarray:
    xs, ys = shapely.get_coordinates(shapely.from_wkb(pyogrio.raw.read(path)[2])).T / METRES
    return np.column_stack([xs // APART, -ys, xs % APART]).astype(int)


def measure(cut: Cut, draw: int, done: set[str]) -> Iterator[tuple[str, float, np.ndarray]]:
    """Each kind of labels that is not `done`, with its score and its points."""
    (folder := cut.folder / f"labels-{draw}").mkdir(exist_ok=True)
    rng = np.random.default_rng(draw)
    drawn = {
        "best": cut.in_each_class(FOR_A_CLASS, rng),
        f"random {TO_MATCH}": cut.anywhere(TO_MATCH, rng),
        f"random {MANY}": cut.anywhere(MANY, rng),
    }
    if "forest" not in done:
        yield "forest", cut.forest(drawn["best"]), drawn["best"]
    for labels, points in drawn.items():
        if labels not in done:
            yield (
                labels,
                cut.score(cut.model([cut.write(folder / f"{labels}.gpkg", points)])),
                points,
            )

    first = cut.in_each_class(TO_START, rng)
    masks, model = [cut.write(folder / "first.gpkg", first)], None
    for before, total in pairwise([len(first), *ROUNDS]):
        answered, labels = folder / f"round-{total}.gpkg", f"suggested {total}"
        if labels not in done:
            model, scenes = model or cut.model(masks), [scene.path for scene in cut.train]
            asked = folder / "next.gpkg"
            cryobench.suggest(model, scenes, total - before, asked, bands=model.bands, force=True)
            model = cut.model([*masks, cut.write(answered, points := points_in(asked))])
            yield labels, cut.score(model), points
        masks.append(answered)


def rows_in(table: Path) -> list[dict[str, str]]:
    with table.open(newline="") as file:
        return list(csv.DictReader(file, COLUMNS))


def report(rows: list[dict[str, str]]) -> None:
    curve = [f"suggested {total}" for total in ROUNDS]
    kinds = ["forest", "best", *curve, f"random {TO_MATCH}", f"random {MANY}"]
    found: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        found[row["set"], row["cut"]][row["labels"]].append(float(row["miou"]))
    means = {
        f"{name}, {cut}": [float(np.mean(own[kind])) for kind in kinds]
        + [dict(zip(CUTS, WITH_ALL_LABELS[name], strict=False)).get(cut, np.nan)]
        for name, cut in product(SETS, CUTS)
        if len(own := found[name, cut]) == len(kinds)
    }
    means["mean"] = np.mean(list(means.values()), axis=0).tolist()

    def line(title: str, values: list[float]) -> list[str]:
        forest, best, *grown, to_match, many, with_all = values
        enough = (str(total) for total, own in zip(ROUNDS, grown, strict=True) if own >= to_match)
        figures = (
            f"{best - forest:+.1f}",
            next(enough, f"over {ROUNDS[-1]}"),
            f"{many / with_all:.1%}",
            f"{grown[-1] / with_all:.1%}",
        )
        return [title, *(f"{value:.1f}" for value in values), *figures]

    header = ["set and cut", *kinds, "all labels", "lead", "to match", "random", "suggested"]
    print_table("Test mIoU", header, [line(*pair) for pair in means.items()])
    for kind in "random", "suggested":
        shares = [float(row["on_edges"]) for row in rows if row["labels"].startswith(kind)]
        print(f"Of the {kind} points, {np.mean(shares):.0f} % touch another class.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--cuts", nargs="+", choices=CUTS, default=CUTS[:2])
    parser.add_argument("--draws", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", NotGeoreferencedWarning)
    options.work.mkdir(parents=True, exist_ok=True)
    (table := options.work / "few_labels.csv").touch()

    def rows_of(draw: int, cut: str, name: str) -> list[dict[str, str]]:
        key = name, cut, str(draw)
        return [row for row in rows_in(table) if (row["set"], row["cut"], row["draw"]) == key]

    runs = list(product(options.draws, options.cuts, options.sets))
    for draw, cut, name in runs:
        scenes, started = Cut(name, cut, options.data, options.work), time.process_time()
        done = {row["labels"] for row in rows_of(draw, cut, name)}
        for labels, miou, points in measure(scenes, draw, done):
            numbers = miou, scenes.on_edges(points), time.process_time() - started
            with table.open("a", newline="") as file:
                csv.writer(file).writerow([name, cut, draw, labels, *np.round(numbers, 2)])
            started = time.process_time()
    report([row for run in runs for row in rows_of(*run)])


if __name__ == "__main__":
    main()
