"""Searching a catalogue on a loopback server, and reading what it lists."""

import json
from contextlib import ExitStack
from datetime import date

import numpy as np
import pytest
import rasterio
import shapely
from pyproj import Transformer

import cryobench
from cryobench.core.errors import CryobenchError, DataError
from cryobench.geo import assets, products
from cryobench.geo.search import _bounds
from tests.fakes.products import CORNER, CRS, write_item
from tests.geo.test_products import REFLECTANCE, assert_is_the_scene, sources
from tests.support import buckets
from tests.support.folders import UserFolder
from tests.support.servers import JsonAnswers, serving, serving_catalogue, serving_ranges
from tests.support.studies import run_cli

pytestmark = pytest.mark.server
COLLECTION = "sentinel-2-l2a"


def ground(left, top, right, bottom):
    """In degrees, of these pixels of 10 m."""
    box = shapely.box(left, -bottom, right, -top)
    to_degrees = Transformer.from_crs(CRS, "EPSG:4326", always_xy=True).transform
    box = shapely.transform(box, lambda xy: np.column_stack(to_degrees(*(xy * 10 + CORNER).T)))
    return shapely.geometry.mapping(box)


def write_area(path, *pixels):
    feature = {"type": "Feature", "properties": {}, "geometry": ground(*pixels)}
    path.write_text(json.dumps({"type": "FeatureCollection", "features": [feature]}))
    return path


class Catalogue:
    """Its scenes are 48 px wide, and the area is their columns 8 to 24 and rows 4 to 36."""

    def __init__(self, folder, stack, merge=False):
        self.folder, self.out, self.items, self.asked = folder, folder / "found", [], []
        self.area, self.sent = write_area(folder / "area.geojson", 8, 4, 24, 36), []
        self.files = stack.enter_context(serving_ranges(folder, sent=self.sent))
        self.url = stack.enter_context(serving_catalogue(self.items, merge, self.asked))

    def add(self, name, day, cloud=(0, 0), columns=(0, 48), clock="05:00:00", **properties):
        """`cloud` and `columns` are the columns that it hides and that the item covers."""
        scl = np.full((24, 24), 4)
        scl[:, cloud[0] // 2 : cloud[1] // 2] = 9
        properties["datetime"] = f"{day}T{clock}Z"
        item = json.loads(
            write_item(self.folder, name, REFLECTANCE, scl=scl, **properties).read_text()
        )
        item |= {"collection": COLLECTION, "geometry": ground(columns[0], 0, columns[1], 48)}
        item["links"] = [{"rel": "self", "href": f"{self.files}/{name}.json?key=secret"}]
        self.items.append(item)
        return item

    def search(self, dates="2019/2022", collection=COLLECTION, **options):
        found = cryobench.search(self.url, collection, self.area, dates, self.out, **options)
        return {own.path.stem: own.clear for own in found}


@pytest.fixture
def catalogue(tmp_path, request):
    with ExitStack() as stack:
        yield Catalogue(tmp_path, stack, getattr(request, "param", False))


@pytest.mark.parametrize("catalogue", [False, True], indirect=True)
def test_every_page_is_read_and_no_band(catalogue):
    for n, day in enumerate(("2018-08-01", "2019-03-01", "2019-08-01", "2020-09-30", "2022-07-01")):
        catalogue.add(f"s{n}", day)
    catalogue.add("beside", "2020-08-01", columns=(30, 48))
    assert [*catalogue.search(months="jul-sep")] == ["s2", "s3", "s4"]
    assert [own.get("token") for own in catalogue.asked] == [None, 2]
    assert not catalogue.sent
    assert "secret" not in (catalogue.out / "s2.json").read_text()
    assert [own.date.year for own in sources(catalogue.out)] == [2019, 2020, 2022]
    assert_is_the_scene(sources(catalogue.out)[0])


def test_a_search_address_is_paged_by_post(catalogue):
    for n in range(5):
        catalogue.add(f"s{n}", "2020-08-01")
    assert [own.name for own in sources(f"{catalogue.url}/search")] == [f"s{n}" for n in range(5)]


def test_cloud_is_judged_over_the_area_and_not_the_tile(catalogue):
    catalogue.add("cloudy_tile", "2020-07-01", (24, 48), **{"eo:cloud_cover": 50})
    catalogue.add("cloudy_lake", "2020-08-01", (8, 12), **{"eo:cloud_cover": 8})
    catalogue.add("half", "2021-07-01", columns=(16, 48))
    catalogue.add("west", "2021-08-01", columns=(0, 16), clock="23:59:55")
    catalogue.add("east", "2021-08-02", (22, 24), columns=(16, 48), clock="00:00:08")
    shares = {"cloudy_tile": 1, "cloudy_lake": 0.75, "half": 0.5, "west": 0.875, "east": 0.875}
    assert catalogue.search(max_cloud=100) == pytest.approx(shares, abs=0.02)
    assert {name.rpartition("/")[2] for name, _ in catalogue.sent} == {"SCL.tif"}
    for options in ({"max_cloud": 20}, {"clearest": True}):
        assert catalogue.search(**options).keys() == {"cloudy_tile", "west", "east"}
    # What the first search alone found is put aside, and is no scene.
    assert (catalogue.out / "kept/half.json").is_file()
    assert sources(catalogue.out / "kept")[0].is_bystander


@pytest.mark.parametrize(
    ("months", "expected"),
    [("dec-feb", "a c"), ([1, 2, 12], "a c"), ("9,7", "d"), (None, "a c")],
)
def test_a_season_is_not_cut_in_two(catalogue, months, expected):
    days = "2019-12-10", "2020-01-10", "2020-12-10", "2020-07-10", "2020-09-10"
    for name, day, cloud in zip("abcde", days, (10, 12, 0, 14, 16), strict=True):
        catalogue.add(name, day, (0, cloud))
    assert [*catalogue.search(months=months, clearest=True)] == expected.split()


def test_a_scene_whose_cloud_is_not_known_does_not_pass_for_clear(catalogue):
    item = catalogue.add("a", "2020-08-01", **{"eo:cloud_cover": 30})
    del item["assets"]["scl"]
    assert catalogue.search(clearest=True) == pytest.approx({"a": 0.7})
    del item["properties"]["eo:cloud_cover"]
    with pytest.raises(DataError, match="cannot be judged"):
        catalogue.search(clearest=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dates": "2022/2019"}, "earlier date"),
        ({"dates": "01-08-2020"}, "--dates is like"),
        ({"dates": "2021"}, "Widen the search"),
        ({"months": "13"}, "--months is like"),
        ({"max_cloud": 10}, r"best leaves (49|5[01]) % unseen"),
        ({"collection": "sentinel-2-l2"}, "sentinel-2-l2a"),
    ],
)
def test_a_search_that_cannot_succeed_says_why(catalogue, options, message):
    catalogue.add("a", "2020-08-01", (0, 16))
    with pytest.raises(CryobenchError, match=message):
        catalogue.search(**options)
    assert not catalogue.out.exists()


@pytest.mark.parametrize("path", ["absent", "a.json", "a/B04.tif", "list.json", "static.json"])
def test_an_address_that_is_no_api_is_refused(catalogue, path):
    catalogue.add("a", "2020-08-01")
    static = {"type": "Catalog", "id": "a", "stac_version": "1.0.0", "description": "", "links": []}
    for name, document in (("list", []), ("static", static)):
        (catalogue.folder / f"{name}.json").write_text(json.dumps(document))
    catalogue.url = f"{catalogue.files}/{path}"
    with pytest.raises(DataError, match="cannot be searched"):
        catalogue.search()


def test_an_area_across_the_date_line_is_asked_for_as_such():
    ring = np.array([(179, -78), (-179, -78), (-179, -77), (179, -77), (179, -78)])
    assert _bounds(ring) == [179, -78, -179, -77]


def test_a_dataset_of_found_items_has_only_the_area(catalogue):
    for n in range(3):
        catalogue.add(f"s{n}", f"202{n}-08-01")
    catalogue.search()
    write_area(catalogue.folder / "lake.geojson", 12, 10, 20, 30)
    labels = {"masks": "lake.geojson", "bands": ["blue", "green"]}
    found = UserFolder(catalogue.folder).pixels(images="found/*", **labels)["s0"]
    np.testing.assert_allclose(found.image, REFLECTANCE[:2, 4:36, 8:24] * 1e4, atol=0.51)
    assert (found.labels[6:26, 4:12] == 1).all()
    assert found.labels.sum() == 160


def test_predict_maps_the_area_that_was_searched_or_another(catalogue, request):
    catalogue.add("a", "2020-08-01", (8, 12))
    options = "--collection", COLLECTION, "--area", catalogue.area, "--dates", "2020", "--clearest"
    said = run_cli("search", "--catalogue", catalogue.url, *options, "-o", catalogue.out)
    assert f"a.json: {date(2020, 8, 1)}, 7" in said.out, said.err
    model = request.config.rootpath / "tests/released/905d037/model"
    other = write_area(catalogue.folder / "other.geojson", 30, 40, 60, 46)
    for n, (area, expected) in enumerate(
        [((), (8, 4, 24, 36)), (("--area", other), (30, 40, 48, 46)), (("--area", "all"), None)]
    ):
        maps = catalogue.folder / f"maps{n}"
        outcome = run_cli("predict", model, catalogue.out, *area, "--force", "-o", maps)
        assert outcome.status == 0, outcome.err
        with rasterio.open(maps / "a.tif") as file:
            left, bottom, right, top = (np.subtract(file.bounds, CORNER * 2) / 10).tolist()
        assert (left, -top, right, -bottom) == (expected or (0, 0, 48, 48))


@pytest.mark.parametrize("from_file", [False, True])
def test_an_item_and_its_assets_in_a_bucket(tmp_path, bucket, monkeypatch, from_file):
    write_item(tmp_path, "a", REFLECTANCE)
    for path in (path for path in tmp_path.rglob("*") if path.is_file()):
        bucket.client.upload_file(path, bucket.name, path.relative_to(tmp_path).as_posix())
    monkeypatch.setenv("AWS_ENDPOINT_URL", bucket.endpoint)
    key, secret, _ = buckets.CREDENTIALS.values()
    if from_file:
        # GDAL does not know this variable, and so must be given what boto3 finds.
        (tmp_path / "keys").write_text(
            f"[default]\naws_access_key_id = {key}\naws_secret_access_key = {secret}"
        )
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    [product] = sources(f"s3://{bucket.name}/a.json")
    with products._reading([product.band("red").asset]):
        assert rasterio.env.get_gdal_config("AWS_ACCESS_KEY_ID") == key
    assert_is_the_scene(product)
    assert not rasterio.env.hasenv()
    assert "AWS keys" in sources(f"s3://{bucket.name}/absent.json")[0].problem


def test_a_planetary_file_is_signed_only_when_it_is_opened(monkeypatch):
    settings = pytest.importorskip("planetary_computer.settings").Settings
    asked, host = [], "https://account.blob.core.windows.net"

    class Tokens(JsonAnswers):
        def do_GET(self):
            asked.append(self.path)
            token = {"token": "sig=abc", "msft:expiry": "2099-01-01T00:00:00Z"}
            status = 404 if "other" in self.path else 200
            self.answer({} if "broken" in self.path else token, status)

    with serving(Tokens) as url:
        monkeypatch.setenv("PC_SDK_SAS_URL", url)
        monkeypatch.setattr(settings, "get", staticmethod(settings))
        asset = assets.asset_at(f"{host}/scenes/B04.tif")
        assert not asked
        assert assets.gdal_address(asset) == f"/vsicurl/{host}/scenes/B04.tif?sig=abc"
        assert assets.signed(f"{host}/other/a.tif") == f"{host}/other/a.tif"
        with pytest.raises(DataError, match="cannot be signed"):
            assets.signed(f"{host}/broken/a.tif")
    assert asked == ["/account/scenes", "/account/other", "/account/broken"]
