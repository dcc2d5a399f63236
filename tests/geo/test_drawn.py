"""LabelMe and COCO, which are in pixels and need no georeferencing."""

import base64
import io
import json
from itertools import groupby

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from cryobench.core.errors import DataError
from cryobench.core.labels import IGNORED
from tests.support.outlines import labelled, painted, write_json

LAKE = painted((2, 4, 10, 20, 1))
RAGGED = painted((2, 4, 10, 20, 1), (4, 8, 6, 11, 0), (20, 31, 24, 32, 1))
# What pycocotools 2.0.11 makes of RAGGED.
COMPRESSED = "R38`0000000JB2>NB2>NB2>40000000000000000j8L"
RING = [4, 2, 20, 2, 20, 10, 4, 10]


def shape(kind, points, label="lake", **more):
    return {"label": label, "shape_type": kind, "points": points, **more}


def labelme(tmp_path, *shapes, width=32, **rules):
    document = {"shapes": shapes, "imagePath": "..\\a.png", "imageHeight": 24, "imageWidth": width}
    return labelled(write_json(tmp_path / "a.json", document), grid=None, **rules)


def png(values):
    Image.fromarray(values).save(file := io.BytesIO(), "png")
    return base64.b64encode(file.getvalue()).decode()


RECTANGLE = shape("rectangle", [[20, 10], [4, 2]])


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ([], painted()),
        ([shape(None, np.reshape(RING, (4, 2)).tolist(), "Lake")], LAKE),
        ([RECTANGLE], LAKE),
        (
            [shape("circle", [[12, 10], [15, 14]])],
            np.fromfunction(lambda y, x: np.hypot(x + 0.5 - 12, y + 0.5 - 10) < 5, LAKE.shape),
        ),
        ([shape("mask", [[4, 2], [31, 23]], mask=png(RAGGED[2:, 4:]))], RAGGED),
        (
            [
                RECTANGLE,
                shape("rectangle", [[8, 4], [11, 6]], "_background_"),
                shape("rectangle", [[0, 0], [2, 2]], "__ignore__"),
            ],
            painted((2, 4, 10, 20, 1), (4, 8, 6, 11, 0), (0, 0, 2, 2, IGNORED)),
        ),
    ],
)
def test_labelme_shapes(tmp_path, shapes, expected):
    labels, notes = labelme(tmp_path, *shapes)
    assert_array_equal(labels, expected)
    assert not notes


def test_labelme_names_what_it_leaves_out(tmp_path):
    faulty = [shape("polygon", [[1, 1], [5, 5]]), shape("rectangle", [[2, 2], [2, 9]])]
    labels, notes = labelme(tmp_path, RECTANGLE, shape("point", [[1, 1]], "camp"), *faulty)
    assert_array_equal(labels, LAKE)
    assert notes["labels left out"].cases == ["shape 2 (camp)"]
    assert notes["unreadable labels"].cases == ["shape 3 (lake)", "shape 4 (lake)"]


@pytest.mark.parametrize(
    "broken",
    [
        shape("mask", [[0, 0], [1, 1]], mask="abcd"),
        shape("polygon", [[1, 1], [9, None], [5, 5]]),
        shape("polygon", [[1, 1, 0], [9, 1, 0], [9, 9, 0], [1, 9, 0]]),
        shape("polygone", [[1, 1], [9, 1], [5, 5]]),
    ],
)
def test_labelme_refuses_a_broken_shape(tmp_path, broken):
    with pytest.raises(DataError, match=r"1 broken shape: shape 2 \(lake\): \w"):
        labelme(tmp_path, RECTANGLE, broken)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"width": 64}, "drawn on an image of 64 x 24 px, but .* is 32 x 24"),
        ({"classes": ("land", "pond")}, r"'lake' \(1\)"),
        ({"where": "label = 'lake'"}, "no attributes.*Remove `where`"),
    ],
)
def test_labelme_refusals(tmp_path, settings, message):
    with pytest.raises(DataError, match=message):
        labelme(tmp_path, RECTANGLE, **settings)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_labelme_as_an_editor_saves_it(tmp_path, encoding):
    document = {"flags": {"features": True}, "shapes": [RECTANGLE]}
    (tmp_path / "a.json").write_text(f"\r\n{json.dumps(document)}", encoding)
    assert_array_equal(labelled(tmp_path / "a.json")[0], LAKE)


def coco(tmp_path, segmentations):
    """By file name."""
    images = [
        {"id": index, "file_name": name, "height": 24, "width": 32}
        for index, name in enumerate(segmentations)
    ]
    annotations = [
        {"id": 7, "image_id": index, "category_id": 5, "segmentation": found}
        for index, found in enumerate(segmentations.values())
        if found is not None
    ]
    categories = [{"id": 0, "name": "unused"}, {"id": 5, "name": "lake"}]
    document = {"images": images, "annotations": annotations, "categories": categories}
    return write_json(tmp_path / "coco.json", document)


def runs(mask):
    counts = [len(list(run)) for _, run in groupby([0, *mask.T.ravel()])]
    return {"size": [24, 32], "counts": [counts[0] - 1, *counts[1:]]}


def test_coco(tmp_path):
    noise = np.random.default_rng(0).integers(0, 2, LAKE.shape)
    cases = {
        "train/a.png": ([RING, RING], LAKE),
        "test\\a.png": (runs(noise), noise),
        "b.png": ({"size": [24, 32], "counts": COMPRESSED}, RAGGED),
        "c.png": (runs(LAKE), LAKE),
        "full.png": (runs(LAKE * 0 + 1), LAKE * 0 + 1),
        "dry.png": (None, painted()),
    }
    path = coco(tmp_path, {name: case[0] for name, case in cases.items()})
    for name, (_, expected) in cases.items():
        image = name.replace("\\", "/").replace("png", "tif")
        labels, notes = labelled(path, grid=None, image=image)
        assert_array_equal(labels, expected, name)
        assert not notes
    with pytest.raises(DataError, match=r"d\.tif is not among the images"):
        labelled(path, image="d.tif")
    with pytest.raises(DataError, match="could be 'train/a"):
        labelled(path, image="val/a.tif")


def test_in_coco_a_ring_within_another_is_a_hole_and_one_within_that_an_island(tmp_path):
    boxes = [(6, 3, 16, 9), (4, 2, 20, 10), (8, 4, 11, 6), (18, 8, 24, 14)]
    rings = [[left, top, right, top, right, end, left, end] for left, top, right, end in boxes]
    labels, _ = labelled(coco(tmp_path, {"a.png": rings}), grid=None)
    expected = painted((2, 4, 10, 20, 1), (3, 6, 9, 16, 0), (4, 8, 6, 11, 1), (8, 18, 14, 24, 1))
    assert_array_equal(labels, expected)


@pytest.mark.parametrize(
    ("listed", "extra", "image"),
    [
        (f"a_png.rf.{'5f' * 16}.jpg", "a.png", f"a_png.rf.{'5f' * 16}.jpg"),
        (f"a-1_png.rf.{'5f' * 16}.jpg", "a.1.png", "a.1.tif"),
        (f"a_png.rf.{'5f' * 16}.jpg", None, "a.tif"),
        ("images/3/0c4fe21a-a.png", None, "a.tif"),
        ("a.png", None, "0c4fe21a-a.png"),
    ],
)
def test_coco_finds_an_image_that_a_tool_renamed(tmp_path, listed, extra, image):
    path = coco(tmp_path, {listed: [RING], "b.png": None})
    document = json.loads(path.read_text())
    document["images"][0]["extra"] = extra and {"name": extra}
    assert_array_equal(labelled(write_json(path, document), grid=None, image=image)[0], LAKE)


@pytest.mark.parametrize(
    "found",
    [[RING, [1, 2, 3]], [RING, None], [None, RING], {"size": [24, 32], "counts": COMPRESSED[:-3]}],
)
def test_coco_refuses_a_broken_shape(tmp_path, found):
    with pytest.raises(DataError, match=r"1 broken shape: annotation 7 of a\.png: \w"):
        labelled(coco(tmp_path, {"a.png": found}))


def test_coco_names_what_covers_no_ground_and_keeps_the_rest(tmp_path):
    path = coco(tmp_path, {"a.png": [], "b.png": [RING, [1, 1, 2, 2]]})
    assert labelled(path)[1]["unreadable labels"].cases == ["annotation 7 of a.png"]
    labels, notes = labelled(path, image="b.tif")
    assert_array_equal(labels, LAKE)
    assert notes["unreadable labels"].cases == ["part 2 of annotation 7 of b.png"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"shapes": [{"label": "la', "cut short"),
        ('{"shapes": ' + "[" * 30 + "]" * 30 + "}", "more than 30 levels"),
        ('[{"data": 1}]', "not GeoJSON, LabelMe or COCO"),
        ('{"images": []}', "not whole COCO .'annotations' is missing"),
    ],
)
def test_other_json(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(DataError, match=message):
        labelled(tmp_path / "a.json")
