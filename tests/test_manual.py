"""The commands in the manual, as they are printed, on small data where the real data is large."""

import inspect
import json
import re
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import geopandas as gpd
import kfp
import numpy as np
import pytest
import rasterio
import shapely
import typer
from pyogrio.raw import read
from pyproj import Transformer
from rasterio.features import rasterize
from ruamel.yaml import YAML

import cryobench
from cryobench.cli import app
from cryobench.config import Settings, load_settings
from cryobench.datasets.builtin import BUILT_IN
from cryobench.datasets.synthetic import write_raster
from tests.fakes import publishers
from tests.support.kfp_server import kfp_backend
from tests.support.manual import blocks, commands, follow
from tests.support.maps import CRS, PLACE, block, rows_of
from tests.support.outlines import write_polygons
from tests.support.studies import REPOSITORY, TinyStudy
from tests.support.teams import PINNED_IMAGE, use_remote

PAGES = sorted([*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/**/*.md")])
REFERENCE = REPOSITORY / "docs" / "reference"


@pytest.mark.parametrize(
    ("shorter", "least_iou"),
    [
        (["--set", "grid.encoders=unet", "--set", "train.steps=120"], 0.55),
        pytest.param([], 0.7, marks=pytest.mark.slow),
    ],
)
def test_everest_goes_from_its_files_to_a_map(real_data, tmp_path, monkeypatch, shorter, least_iou):
    page, source = "docs/imagery-to-map.md", real_data("everest_landsat_rgi").resolve()
    monkeypatch.chdir(tmp_path)
    for words in commands(page):
        follow(words, *(shorter if words[1] in ("run", "export") else []))
        if words[0] == "mkdir":
            for name in blocks(page, "text")[0].split():
                shutil.copy(source / name, words[-1])
            Path("params.yaml").write_text(blocks(page, "yaml")[0])

    tiles = TinyStudy(Path()).results(*shorter)[0].data.manifest.tiles
    other, glacier = np.sum([tile.class_pixels for tile in tiles], axis=0)
    assert (other + glacier, round(glacier / (655 * 800), 3)) == (655 * 800, 0.540)
    assert "Findings" in Path("runs/report/index.html").read_text()
    [made] = Path("maps").glob("LE7*.gpkg")
    facts, _, shapes, (names, _, areas, zones) = read(made)
    glaciers = shapely.union_all(shapely.from_wkb(shapes[names == "glacier"]))
    outlines = shapely.make_valid(shapely.from_wkb(read(next(source.glob("*.gpkg")))[2]))
    projected = Transformer.from_crs(4326, facts["crs"], always_xy=True).transform
    with rasterio.open(next(source.glob("*_RGB.tif"))) as file:
        scene = shapely.box(*file.bounds)
    inventory = shapely.union_all(shapely.transform(outlines, projected, interleaved=False)) & scene
    assert (glaciers & inventory).area / (glaciers | inventory).area > least_iou
    assert np.sum(areas) == pytest.approx(655 * 800 * 30**2 / 0.9996**2 / 1e6, rel=1e-4)
    assert len({*zones} - {None}) == 86
    _, whole = rows_of(Path("assessment/assessment.csv"))
    assert float(whole["area_km2"]) == pytest.approx(inventory.area / 0.9996**2 / 1e6, rel=0.04)
    by_glacier = rows_of(Path("assessment/assessment.zones.csv"))[1::2]
    true = shapely.area(shapely.transform(outlines, projected, interleaved=False) & scene) / 1e6
    ends = np.array([[float(row[f"seen_{e}_km2"]) for row in by_glacier] for e in ("low", "high")])
    assert float(whole["trained_on"]) == pytest.approx(13 / 16, abs=0.01)
    assert np.mean((ends[0] - 0.01 < true) & (true < ends[1] + 0.01)) > 0.93
    assert "blocks of one scene" in Path("model/README.md").read_text()


def test_the_readme_goes_from_everests_files_to_areas_by_glacier(real_data, tmp_path, monkeypatch):
    source = real_data("everest_landsat_rgi").resolve()
    monkeypatch.chdir(tmp_path)
    for words in (words for words in commands("README.md") if words[0] != "make"):
        said = follow(
            words, *["--set", "grid.encoders=threshold"] * (words[1] in ("run", "export"))
        )
        if words[0] == "mkdir":
            for name in re.findall(
                r"`(\w+\.(?:tif|gpkg))`", (REPOSITORY / "README.md").read_text()
            ):
                shutil.copy(source / name, words[-1])
            Path("params.yaml").write_text(blocks("README.md", "yaml")[0])
    rows = [row for row in rows_of(Path("maps/zones.csv")) if row["zone"].startswith("RGI60")]
    assert len({row["zone"] for row in rows}) == 86
    assert (said.out + said.err).count("not masked") == 1
    # Both classes together fill the outlines and their margins.
    with rasterio.open(next(source.glob("*_RGB.tif"))) as file:
        outlines = gpd.read_file(next(source.glob("*.gpkg"))).to_crs(file.crs).make_valid()
        ground = outlines.buffer(100).union_all() & shapely.box(*file.bounds)
    total = sum(float(row["seen_km2"] or 0) for row in rows)
    assert total == pytest.approx(ground.area / 1e6, rel=0.02)


@pytest.mark.network
def test_everest_goes_from_no_labels_to_an_assessed_area(real_data, tmp_path, monkeypatch):
    """The inventory answers for the labeller."""
    page, source = "docs/few-labels.md", real_data("everest_landsat_rgi").resolve()
    with rasterio.open(scene := next(source.glob("*_RGB.tif"))) as file:
        crs, corner, shape = file.crs.to_wkt(), file.transform, file.shape
    outlines = shapely.from_wkb(read(next(source.glob("*.gpkg")))[2])
    projected = Transformer.from_crs(4326, crs, always_xy=True).transform
    outlines = shapely.transform(outlines, projected, interleaved=False)
    truth, names = rasterize(outlines, shape, transform=corner), np.array(["other", "glacier"], "O")

    def label(path, field):
        facts, _, shapes, values = read(path)
        cols, rows = ~corner @ tuple(shapely.get_coordinates(shapely.from_wkb(shapes)).T)
        fields = dict(zip(facts["fields"], values, strict=True))
        fields[field] = names[truth[rows.astype(int), cols.astype(int)]]
        Path(path).unlink()
        write_polygons(Path(path), shapely.from_wkb(shapes), crs, **fields)

    monkeypatch.chdir(tmp_path)
    (settings, more), rng, right = blocks(page, "yaml"), np.random.default_rng(0), []
    for words in commands(page):
        said = follow(words)
        if words[0] == "mkdir":
            shutil.copy(scene, "data")
            rows, cols = np.vstack([rng.choice(np.argwhere(truth == n), 25) for n in (0, 1)]).T
            clicks = shapely.points(*corner @ (cols + 0.5, rows + 0.5))
            write_polygons(Path("data/points.gpkg"), clicks, crs, **{"class": names.repeat(25)})
            Path("params.yaml").write_text(settings)
        elif words[1] == "run":
            assert "of 50 held-out labels" in said.out
        elif words[1] == "predict":
            assert "unlike any in training" not in said.err
            with rasterio.open(Path("maps") / scene.name) as file:
                right.append(np.mean(file.read(1) == truth))
        elif words[1] == "suggest":
            label("data/next.gpkg", "class")
            Path("params.yaml").write_text(re.sub(r" +masks: .*\n", more, settings))
        elif words[1] == "sample":
            label("sample.gpkg", "reference")
    assert 0.65 < right[0] < right[1]
    _, glacier = rows_of(Path("assessment/assessment.csv"))
    assert float(glacier["low_km2"]) < 254.7 < float(glacier["high_km2"])


def test_areas_and_series_from_the_command_line_and_from_python(study, monkeypatch):
    monkeypatch.chdir(study.folder)
    study.run()
    study.command("export", "--dataset", "lakes", "-o", "model")
    with rasterio.open(next(study.data.glob("test/images/*"))) as file:
        values, bands = file.read(), file.descriptions
    for name in ("scene", "scenes/a_2001-08-01", "scenes/a_2002-08-01"):
        write_raster(Path(f"{name}.tif"), values, bands, **PLACE)
    write_polygons(Path("glaciers.gpkg"), [block(0, 0, 12, 48)], CRS, name=["north"])
    names = {}
    for words in commands("docs/areas.md"):
        follow(words, *["--reference", "glaciers.gpkg"] * (words[1] == "assess"))
    exec(blocks("docs/areas.md", "python")[0], names)
    lake = names["found"].classes[1]
    assert lake["low_km2"] < 12 * 48 / 100 < lake["high_km2"]
    for words in commands("docs/series.md")[:2]:
        follow(words)
    exec(blocks("docs/series.md", "python")[0], names)
    assert [(row["zone"], row["rate"]) for row in names["found"].trends[1::2]] == [
        ("all", 0),
        ("north", 0),
    ]


@pytest.mark.training
def test_maps_from_the_command_line_and_from_python(study, monkeypatch):
    monkeypatch.chdir(study.folder)
    Path("scenes").mkdir()
    shutil.copy(next(study.data.glob("test/images/*")), "scenes/new.tif")
    names = {}
    exec(blocks("docs/maps.md", "python")[0], names)
    for words in commands("docs/maps.md"):
        follow(words)
    with rasterio.open("maps/new.tif") as file:
        np.testing.assert_array_equal(file.read(1), names["indices"])
    np.testing.assert_array_equal(names["chances"].argmax(axis=0), names["indices"])
    assert names["results"].cells[0]["miou"] == float(study.table()[0]["miou"])
    assert names["cryobench"].read_results("params.yaml") == names["results"]


@pytest.mark.training
def test_the_papers_route_on_stand_ins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = YAML().load(REPOSITORY / "params.yaml")
    settings["grid"]["encoders"] = ["unet"]
    settings["train"] |= {"epochs": 1, "batch_size": 2, "crop": 64}
    settings["lr_search"], settings["model"] = {"rates": [1e-4]}, {"unet_width": 2}
    Path("params.yaml").write_text(json.dumps(settings))
    for name, dataset in BUILT_IN.items():
        monkeypatch.setitem(
            BUILT_IN, name, replace(dataset, card=replace(dataset.card, downloads=()))
        )
    for words in commands("docs/reproduce-the-paper.md"):
        if words[1] == "data":
            name = words[3]
            getattr(publishers, f"{name}_authors", publishers.gsdd)(Path("downloads", name))
            follow(words, "--from", f"downloads/{name}")
        elif words[1] != "weights":
            follow(words)
    rows = TinyStudy(tmp_path).table()
    assert len(rows) == 6 * 3
    assert {(row["status"], row["recipe"]) for row in rows} == {("done", "fair")}


@pytest.mark.filterwarnings("ignore:This client only works")
def test_the_kubeflow_route_on_a_loopback_backend(study, bucket, monkeypatch):
    monkeypatch.chdir(study.folder)
    page = "docs/kubeflow.md"
    cluster = YAML().load(blocks(page, "yaml")[0])["cluster"] | {"image": PINNED_IMAGE}
    study.change(**bucket.store_settings(), cluster=cluster)
    use_remote(study.folder, bucket)
    study.add_backbone()
    with kfp_backend() as backend:
        follow(["cryobench", "data", "add", "lakes"])
        # The other commands need the paper's archives, or a W&B server.
        for words in commands(page):
            if words[:2] == ["cryobench", "submit"]:
                words[words.index("--host") + 1] = backend.host
                assert "run-0" in follow(words).out
        exec(blocks(page, "python")[0], {"client": kfp.Client(host=backend.host)})
    assert len(backend.runs) == 2
    assert "nvidia.com/gpu.present" in json.dumps(backend.runs[0])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_reference_is_current():
    written = runpy.run_path(str(REPOSITORY / "scripts" / "reference.py"))["pages"]()
    for name, text in written.items():
        assert (REFERENCE / name).read_text("utf-8") == text, "`make docs` writes it again"


def explained_in(text):
    """What the rows of its tables name in their first cell, if their last says something."""
    rows = [line.split("|")[1:-1] for line in text.splitlines() if line.startswith("| `")]
    assert all(len(row) == 3 for row in rows), "a | would break its table"
    assert [row[0] for row in rows if not row[-1].strip()] == []
    return [row[0].strip("` ") for row in rows]


def sections_of(page):
    _, *parts = re.split(r"(?m)^## (.*)\n", (REFERENCE / page).read_text("utf-8"))
    return dict(zip(parts[::2], parts[1::2], strict=True))


def test_every_command_and_option_has_a_meaning():
    sections, waiting = sections_of("commands.md"), [("", typer.main.get_command(app))]
    for name, command in waiting:
        inner = getattr(command, "commands", {})
        waiting += [(f"{name} {verb}".strip(), own) for verb, own in inner.items()]
        if not inner:
            rows = explained_in(sections.pop(name))
            shown = [own for own in command.params if not own.hidden]
            flags = {flag for own in shown for flag in own.opts if flag.startswith("-")}
            assert command.help
            assert len(rows) == len(shown)
            assert flags <= set(re.split("[ /]", " ".join(rows)))
    assert not sections


def test_every_setting_has_a_meaning():
    """The keys come from the JSON schema, which the page is not made from."""
    schema = Settings.model_json_schema()

    def keys_of(node, start=""):
        node = schema["$defs"][node["$ref"].rpartition("/")[2]] if "$ref" in node else node
        for name, inner in node.get("properties", {}).items():
            yield start + name
            yield from keys_of(inner, f"{start}{name}.")
        for inner in [*node.get("anyOf", ()), *filter(None, [node.get("items")])]:
            yield from keys_of(inner, start)
        named = [node.get("additionalProperties"), *node.get("patternProperties", {}).values()]
        for inner in named:
            if isinstance(inner, dict):
                yield from keys_of(inner, f"{start}<name>.")

    # A GPU class's tolerations are written as the cluster's are.
    keys = {key for key in keys_of(schema) if "<name>.tolerations." not in key}
    sections = sections_of("settings.md")
    blocks = {name for name, text in sections.items() if not text.strip().startswith("|")}
    assert {*explained_in("".join(sections.values())), *blocks} == keys
    assert "| `train.epochs` | `80` | The length of a training." in sections["train"]


def test_every_public_name_is_in_the_reference():
    sections = sections_of("python.md")
    assert set(cryobench.__all__) - set(sections) == {"__version__"}
    for member in dir(cryobench.Model):
        assert member.startswith("_") or f"### Model.{member}\n" in sections["Model"]
    assert "    min_observed: float = 0.8,\n" in sections["series"]


def test_the_settings_in_the_guide_to_running_load(tmp_path):
    (params := tmp_path / "params.yaml").write_text(blocks("docs/running.md", "yaml")[0])
    words = commands("docs/running.md")[-1]
    settings = load_settings(params, words[3::2])
    assert settings.train.lr == 3e-4
    assert settings.encoders["timm:resnet18.a1_in1k"].weights == "random"


@pytest.mark.parametrize("name", sorted(set(cryobench.__all__) - {"__version__"}))
def test_a_public_name_explains_each_argument_and_gives_an_example(name):
    public = getattr(cryobench, name)
    text = inspect.getdoc(public)
    assert "\nExample:\n" in text
    if inspect.isfunction(public):
        for argument in inspect.signature(public).parameters:
            assert re.search(rf"^ +{argument}: \w|^ +{argument}: [\"`]", text, re.MULTILINE), (
                argument
            )
