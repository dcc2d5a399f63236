"""Input just within each stated limit is read, and input just past it is refused in a line."""

import json
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cryobench.core.documents import is_too_deep, parse_xml
from cryobench.core.errors import DamagedError, DataError
from cryobench.geo.sensors.landsat import Mtl
from cryobench.geo.stac import stac_items
from cryobench.geo.vectors.features import read_features
from cryobench.storage.folder import FolderStore
from cryobench.storage.store import Record
from tests.support.outlines import write_json
from tests.support.servers import serving_ranges

POINT = {"type": "Feature", "geometry": {"type": "Point", "coordinates": [86, 28]}}
TRICKY = st.text('[]{}"\\aé')
VALUES = st.recursive(TRICKY, lambda x: st.lists(x, max_size=3) | st.dictionaries(TRICKY, x))


def nested(levels, inner=0):
    return [nested(levels - 1, inner)] if levels else inner


def depth(value):
    inner = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth, inner), default=0) if isinstance(value, dict | list) else 0


def refused(limit, function, *arguments):
    with pytest.raises((DataError, DamagedError), match=limit) as caught:
        function(*arguments)
    assert "\n" not in str(caught.value)


@given(VALUES, st.integers(25, 31))
def test_depth_is_that_of_the_parsed_document(value, levels):
    document = [[], nested(levels, value), {}]
    assert is_too_deep(json.dumps(document).encode()) == (depth(document) > 30)


def test_nesting(tmp_path):
    def deep(levels):
        return POINT | {"format": 1, "properties": {"a": nested(levels - 2)}}

    path, store = write_json(tmp_path / "a.json", deep(30)), FolderStore(tmp_path)
    assert len(read_features(path, None).ids) == 1
    assert store.read("a.json", Record) == Record()
    assert len(list(parse_xml(b"<a>" * 30 + b"</a>" * 30, "a").iter())) == 30
    for text in (json.dumps(deep(31)), '{"a":' + "[" * 10**5):
        path.write_text(text)
        refused("30 levels", read_features, path, None)
        refused("30 levels", store.read, "a.json", Record)
        refused("30 levels", Mtl, "MTL.json", text.encode())
        assert "30 levels" in str(stac_items(str(path))[0][1])
    (tmp_path / "a.kml").write_text("<a>" * 31 + "</a>" * 31)
    refused("30 levels", read_features, tmp_path / "a.kml", None)
    refused("30 levels", Mtl, "MTL.xml", b"<a>" * 31)


def page(folder, number, then=None, items=1):
    features = [{"stac_version": "1.0.0", "id": number}] * items
    links = [{"rel": "next", "href": f"{then}.json"}] * (then is not None)
    document = {"type": "FeatureCollection", "features": features, "links": links}
    return str(write_json(folder / f"{number}.json", document))


def test_the_pages_and_items_of_a_search(tmp_path):
    pages = [page(tmp_path, n, n + 1 if n < 100 else None, items=100) for n in range(101)]
    assert [item["id"] for _, item in stac_items(pages[1])[::100]] == list(range(1, 101))
    page(tmp_path, 0, 1, items=0)
    refused("more than 100 pages", stac_items, pages[0])
    page(tmp_path, 100, items=101)
    refused("more than 10,000 items", stac_items, pages[1])
    page(tmp_path, 2, then=1)
    refused("never ends: the `next` of its page 3", stac_items, pages[0])


def test_the_size_of_a_response(tmp_path, monkeypatch):
    page(tmp_path, 1)
    size = (tmp_path / "1.json").stat().st_size
    with serving_ranges(tmp_path) as host:
        monkeypatch.setattr("cryobench.geo.assets.MOST_RESPONSE_BYTES", size)
        assert stac_items(f"{host}/1.json")[0][1]["id"] == 1
        monkeypatch.setattr("cryobench.geo.assets.MOST_RESPONSE_BYTES", size - 1)
        assert "MB, which is the limit" in str(stac_items(f"{host}/1.json")[0][1])


def archive(path, others=0, stated=None, name="a.geojson"):
    with zipfile.ZipFile(path, "w") as zipped:
        zipped.writestr(name, json.dumps(POINT))
        for number in range(others):
            zipped.writestr(str(number), "")
        zipped.filelist[0].file_size = stated or zipped.filelist[0].file_size
    return path


def test_zipped_vectors(tmp_path):
    assert len(read_features(archive(tmp_path / "a.zip", 9_999), None).ids) == 1
    refused("10,000 files", read_features, archive(tmp_path / "a.zip", 10_000), None)
    for name in ("a.zip", "a.kmz"):
        path = archive(tmp_path / name, stated=10**8 + 1)
        refused("beyond 100 MB, 200 times its own size", read_features, path, None)
    path = archive(tmp_path / "a.zip", name="inner.zip")
    refused("an archive inside it is not opened", read_features, path, None)
