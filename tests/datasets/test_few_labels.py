"""Points, lines, corrections and outlines that are not complete."""

import json
import re
from contextlib import nullcontext
from itertools import product

import numpy as np
import pytest
import rasterio
import shapely
from numpy.testing import assert_array_equal
from PIL import Image
from rasterio.transform import from_origin

from cryobench.core.errors import DataError
from cryobench.core.labels import IGNORED, combine, piece_pixels
from cryobench.core.tiling import Box
from cryobench.datasets.completeness import DRAWN, SIMILAR
from cryobench.datasets.inspection import InspectionCache
from cryobench.datasets.manifest import is_sparse
from cryobench.datasets.survey import survey
from tests.support.folders import UserFolder
from tests.support.outlines import write_polygons

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
CRS, GRID, SIDE = "EPSG:32645", from_origin(5e5, 3e6, 10, 10), 256
SIX = [(10, 10), (70, 200), (130, 20), (200, 90), (250, 250), (20, 140)]


def at(row, col):
    return shapely.Point(GRID @ (col + 0.5, row + 0.5))


def box(top, left, bottom, right):
    return shapely.box(*GRID @ (left, bottom), *GRID @ (right, top))


class Folder(UserFolder):
    def scene(self, name="a", row=0, col=0, image=None):
        image = self.rng.integers(1, 255, (SIDE, SIDE), np.uint8) if image is None else image
        self.write(
            f"images/{name}.tif", image, crs=CRS, transform=GRID @ GRID.translation(col, row)
        )

    def shapes(self, name, shapes, classes=None, **fields):
        fields |= {"class": np.array(classes, object)} if classes else {}
        write_polygons(self.root / name, shapes, CRS, **fields)
        return name

    def points(self, places=SIX, name="points.gpkg"):
        classes = [("ice", "lake")[n % 2] for n in range(len(places))]
        return self.shapes(name, [at(*place) for place in places], classes)

    def surveyed(self, **keys):
        return survey(self.study(**keys).datasets["own"], self.root, InspectionCache())

    def labels(self, **keys):
        with self.study(**keys).datasets["own"].find(self.root).samples[0].open() as reader:
            return combine(reader.read(Box(0, 0, *reader.shape))).labels


@pytest.fixture
def folder(tmp_path):
    (folder := Folder(tmp_path)).scene()
    return folder


def told(manifest):
    return {found.code: found for found in manifest.diagnostics}


def labelled_places(manifest):
    return np.sum([tile.class_pixels for tile in manifest.tiles], axis=0).tolist()


def test_six_points_ingest_and_are_counted(folder, caplog):
    caplog.set_level("INFO")
    manifest = folder.manifest(masks=folder.points())
    assert is_sparse(manifest.tiles)
    assert labelled_places(manifest) == [3, 3]
    assert all(np.sum([tile.class_pixels for tile in manifest.split("train")], axis=0))
    assert list(told(manifest)) == ["lone scene"]
    assert "labelled pixels: ice 3, lake 3" in caplog.text
    assert "%" not in caplog.text


def test_a_half_done_file_and_points_on_no_image(folder):
    shapes = [at(*place) for place in [*SIX, (5, 5), (6, 6), (900, 9)]]
    name = folder.shapes("next.gpkg", shapes, ["ice", "Lake"] * 3 + [None, " ", "lake"])
    manifest = folder.surveyed(masks=name)
    assert labelled_places(manifest) == [3, 3]
    assert "2 features passed over" in told(manifest)["not labelled yet"].message
    assert "1 of its 7 points and lines lie on no image" in told(manifest)["files"].message


@pytest.mark.parametrize("others", [[(0, 300)], [(0, 900), (900, 0), (900, 900), (0, 600)]])
def test_points_on_few_scenes_are_cut_in_blocks(folder, others):
    for number, corner in enumerate(others):
        folder.scene(f"s{number}", *corner)
    manifest = folder.surveyed(masks=folder.points([*SIX, (9, 309), (99, 399)]))
    assert labelled_places(manifest) == ([4, 4] if len(others) == 1 else [3, 3])
    assert {tile.split for tile in manifest.tiles} == {"train", "val", "test"}
    assert manifest.in_words(2) == "2 blocks"


@pytest.mark.parametrize("split", [{}, {"folds": 3}])
def test_a_point_seen_on_many_dates_stays_in_one_split(folder, split):
    corners = {"a": (0, 0)} | {f"s{n}": (-3 * n, -7 * n) for n in range(1, 6)}
    for name, corner in corners.items():
        folder.scene(name, *corner)
    places = folder.rng.integers(0, 200, (60, 2)).tolist()
    manifest = folder.surveyed(masks=folder.points(places), split=split)
    for row, col in places:
        sides = [
            (tile.split, tile.roles)
            for tile in manifest.tiles
            if tile.box.overlap(
                Box(row - corners[tile.sample][0], col - corners[tile.sample][1], 1, 1)
            )
        ]
        assert len(sides) == 6
        assert len(set(sides)) == 1
    assert "overlap" not in told(manifest)


def test_which_labels_are_sparse(folder):
    def sparse(mask=None, **keys):
        if mask is not None:
            folder.write("masks/a.tif", mask, crs=CRS, transform=GRID)
        return is_sparse(folder.surveyed(ignore=255, **keys).tiles)

    dots, patch = np.full((2, SIDE, SIDE), 255, np.uint8)
    for number, (row, col) in enumerate(SIX):
        dots[row : row + 5, col : col + 5] = number % 2
    patch[50:130, 50:130], patch[60:70, 60:70] = 0, 1
    assert sparse(dots)
    assert not sparse(patch)
    areas = folder.shapes(
        "areas.gpkg", [box(0, 0, 120, 120), box(130, 130, 250, 250)], ["ice", "lake"]
    )
    assert sparse(masks=areas, field="class", outside="ignore")
    # A thin strip, in which the classes meet along only 4 px.
    lake = folder.shapes("lake.gpkg", [box(0, 0, 4, 128)])
    assert not sparse(masks=lake, labelled=folder.shapes("done.gpkg", [box(0, 0, 4, SIDE)]))
    tiles = folder.surveyed(masks=folder.points()).tiles
    assert not is_sparse([tile.model_copy(update={"class_edges": ()}) for tile in tiles])


@pytest.mark.parametrize("radius", [0, 15])
def test_no_correction_makes_chosen_labels_a_sample(folder, radius):
    shapes = [at(*place).buffer(radius) if radius else at(*place) for place in SIX]
    first = folder.shapes("first.gpkg", shapes, ["ice", "lake"] * 3)
    halves = [box(0, 0, 240, 100), box(0, 100, 240, 240)]
    masks = [first, folder.shapes("fixes.gpkg", halves, ["ice", "lake"])]
    assert is_sparse(folder.surveyed(masks=masks, outside="ignore").tiles)


def test_after_points_with_classes_a_file_without_any_is_refused(folder):
    with pytest.raises(DataError, match=r"more\.gpkg has no field `class`"):
        folder.surveyed(masks=[folder.points(), folder.shapes("more.gpkg", [at(3, 3)])])


def test_later_files_win_only_where_they_draw(folder):
    folder.scene("b", 0, 300)
    first = folder.shapes("first.gpkg", [box(10, 10, 50, 50)])
    shapes = [box(10, 10, 20, 20), at(100, 100), box(30, 30, 40, 40)]
    fixes = folder.shapes("fixes.gpkg", shapes, kind=np.array(["ice", "lake", None], object))
    folder.shapes("more/a.geojson", [at(15, 15)])
    expected = np.zeros((SIDE, SIDE))
    expected[10:50, 10:50], expected[10:20, 10:20], expected[[15, 100], [15, 100]] = 1, 0, 1
    masks = [first, fixes, "more/{stem}.geojson"]
    assert_array_equal(folder.labels(masks=masks, field="kind"), expected)
    with pytest.raises(DataError, match=r"would all be 'lake', but .* Set `field: kind`"):
        folder.labels(masks=masks)
    with pytest.raises(DataError, match="unknown field 'sort'"):
        folder.surveyed(masks=[first, masks[2]], field="sort")


def test_corrections_are_marked_and_trained_on(folder):
    lakes = [
        box(row, col, row + 9, col + 9) for row in range(0, SIDE, 64) for col in range(0, SIDE, 64)
    ]
    first = folder.shapes("first.gpkg", lakes)
    before = folder.surveyed(masks=first, labelled="all")
    places = [(t.box.row + 30, t.box.col + 20) for t in before.tiles if t.split != "train"]
    after = folder.surveyed(masks=[first, folder.points(places)], labelled="all")
    marked = [(tile.split, tile.corrections) for tile in after.tiles if tile.corrections]
    assert marked == [("train", (30 * 64 + 20,))] * 5
    assert [tile.split for tile in after.tiles] == [tile.split for tile in before.tiles]


def test_one_pixel_of_each_piece():
    labels = np.full((4, 6), IGNORED, np.uint8)
    labels[:3, 0], labels[:3, 1], labels[[1, 2, 3], [3, 4, 5]] = 0, 1, 1
    assert piece_pixels(labels, 9) == (6, 7, 16)
    assert piece_pixels(labels, 2) == (6, 7)


def test_an_edited_map_goes_by_its_tags_and_makes_scores_circular(folder):
    folder.scene("b", 0, 900)
    edited = np.full((SIDE, SIDE), 255, np.uint8)
    edited[:100], edited[:40] = 1, 0
    folder.write("map.tif", edited, crs=CRS, transform=GRID)
    with rasterio.open(folder.root / "map.tif", "r+") as file:
        file.update_tags(CLASS_0="lake", CLASS_1="ice")
    folder.scene("c", 900, 0)
    first = folder.shapes("first.gpkg", [box(90, 0, 110, 950), box(950, 0, 960, 9)])
    keys = {"masks": [first, "map.tif"], "classes": {"ice": 0, "lake": 255}, "labelled": "all"}
    expected = np.zeros((SIDE, SIDE))
    expected[:40] = expected[100:110] = 1
    assert_array_equal(folder.labels(**keys), expected)
    assert told(folder.surveyed(**keys))["circular labels"].severity == "misleading"


def test_one_pattern_keeps_the_name_of_its_manifest(folder):
    written = '{"images":["images/*.tif"],"masks":"m.gpkg","bands":["x"],'
    written += '"classes":{"ice":[0],"lake":[1]}}'
    for masks in "m.gpkg", ["m.gpkg"]:
        assert folder.study(masks=masks).datasets["own"].reading == written


def test_outside_labelled_only_what_is_drawn_counts_and_is_never_tested(folder):
    folder.scene("b", 0, 300)
    lakes = [box(10, 10, 120, 30), box(200, 200, 210, 210), box(9, 309, 19, 319)]
    keys = {"masks": folder.shapes("lakes.gpkg", lakes)}
    keys["labelled"] = folder.shapes("done.gpkg", [box(0, 0, 128, 128)])
    expected = np.full((SIDE, SIDE), IGNORED)
    expected[:128, :128], expected[10:120, 10:30], expected[200:210, 200:210] = 0, 1, 1
    assert_array_equal(folder.labels(**keys), expected)
    manifest = folder.surveyed(**keys)
    assert labelled_places(manifest) == [128 * 128 - 2200, 2400]
    for tile in manifest.split("test") + manifest.split("val"):
        assert tile.sample == "a"
        assert tile.box.overlap(Box(0, 0, 128, 128))


def test_the_ground_around_points_is_never_given_a_class(folder):
    with pytest.raises(DataError, match="a point says nothing of the ground around it"):
        folder.surveyed(masks=folder.points(), outside="ice")
    folder.scene("b", 0, 300)
    folder.points(name="own/a.geojson")
    (folder.root / "own/b.geojson").write_text(
        json.dumps({"type": "FeatureCollection", "features": []})
    )
    with pytest.raises(DataError, match=r"b\.geojson is empty"):
        folder.surveyed(masks="own/{stem}.geojson")
    assert is_sparse(folder.surveyed(masks="own/{stem}.geojson", outside="ignore").tiles)


def sixteen_lakes(folder):
    """Each is 20 px square, so 0.04 km2."""
    image, corners = folder.rng.normal(200, 10, (SIDE, SIDE)), range(20, SIDE, 64)
    for row, col in product(corners, corners):
        image[row : row + 20, col : col + 20] -= 150
    folder.scene(image=image.astype(np.float32))
    return [box(row, col, row + 20, col + 20) for row, col in product(corners, corners)]


@pytest.mark.parametrize("drawn", [1, 3, 8])
def test_undrawn_lakes_stop_ingest_with_a_picture_of_them(folder, drawn):
    lakes = sixteen_lakes(folder)
    keys = {"masks": folder.shapes("lakes.gpkg", lakes[::-1][:drawn])}
    with pytest.raises(DataError, match="is all the 'lake' drawn") as raised:
        folder.manifest(**keys)
    covered, similar = map(float, re.findall(r"([\d.]+) km2", str(raised.value)))
    assert covered == pytest.approx(0.04 * drawn, rel=0.01)
    assert similar == pytest.approx(0.04 * (16 - drawn), rel=0.35)
    [file] = re.findall(r"\S+\.png", str(raised.value))
    marked = np.asarray(Image.open(file))[:, -SIDE:]
    assert (marked[215:230, 215:230] == DRAWN).all()
    assert (marked[20:40, 20:40] == SIMILAR).all(axis=2).mean() > 0.5
    assert not (marked[50:75] == SIMILAR).all(axis=2).any()


def test_outlines_pass_if_they_are_complete_or_she_says_so(folder):
    lakes = sixteen_lakes(folder)
    assert labelled_places(folder.surveyed(masks=folder.shapes("all.gpkg", lakes)))[1] == 6400
    some = folder.shapes("some.gpkg", lakes[::3])
    assert labelled_places(folder.surveyed(masks=some, labelled="all"))[1] == 2400
    assert labelled_places(folder.surveyed(masks=some, outside="ice"))[1] == 2400


@pytest.mark.parametrize("where", [None, "Area < 12", "Area < 1", "CenLon < 86.9"])
def test_everests_inventory_passes_and_a_part_of_it_does_not(real_data, tmp_path, where):
    source = real_data("everest_landsat_rgi").resolve()
    keys = {"images": f"{source}/*_RGB.tif", "masks": str(next(source.glob("*.gpkg")))}
    keys |= {"bands": ["red", "green", "blue"], "where": where}
    with pytest.raises(DataError, match="looks the same") if where else nullcontext():
        pixels = labelled_places(Folder(tmp_path).surveyed(**keys))
        assert round(pixels[1] / sum(pixels), 3) == 0.540
