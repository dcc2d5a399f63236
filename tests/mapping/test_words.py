"""What `export`, `predict`, `assess` and `series` say, and the methods that they write."""

import numpy as np
import pytest
from rasterio import Affine

import cryobench
from cryobench.analysis.assessment import _trained_in_words
from cryobench.datasets.synthetic import write_raster
from tests.mapping.test_assess import MAPPED, TRUTH, label
from tests.mapping.test_series import LAKE, hidden, write_years
from tests.support.maps import CRS, GRID, rows_of, write_classes


def test_one_name_goes_from_the_export_to_the_methods_of_its_maps(learned, scene, tmp_path, cli):
    model, maps, name = tmp_path / "model", tmp_path / "maps", "test_resnet, fine-tuned"
    options = "--encoder", "timm:test_resnet.r160_in1k", "--protocol", "finetune", "--force"
    assert (
        f"exported {name}: the best on validation among those asked for."
        in learned.command("export", "--dataset", "lakes", *options, "-o", model).out
    )
    assert (model / "README.md").read_text().count(f"# {name} for lakes\n") == 1
    scenes = [tmp_path / f"a_{year}-08-01.tif" for year in (2001, 2002, 2003)]
    for path, metres in zip(scenes, (15, 20, 15), strict=True):
        write_raster(path, *scene, crs=CRS, transform=GRID @ Affine.scale(metres / GRID.a))
    said = cli("predict", model, *scenes, "--areas", "-o", maps)
    assert said.err.count("its pixel size is") == 1
    assert f"{scenes[1]}, and likewise {scenes[0]}, {scenes[2]}: its pixel size is 20 m" in said.err
    assert said.out.count("resampled") == 3
    for row in rows_of(maps / "areas.csv"):
        assert f"its pixel size is {20 if '2002' in row['date'] else 15} m" in row["warnings"]
    cryobench.series(maps)
    methods = (maps / "series.methods.md").read_text()
    assert f"The model was {name}." in methods
    assert "its pixel size is 20 m" in methods.partition("Weigh these warnings")[2]


def test_an_assessment_has_the_methods_of_what_was_done(tmp_path):
    lakes, truth = (
        write_classes(tmp_path / f"{n}.tif", v) for n, v in (("a", MAPPED), ("b", TRUTH))
    )
    points = label(cryobench.sample(lakes, 200, tmp_path / "points.gpkg"))
    for name, reference in (("sample", points), ("census", truth)):
        cryobench.assess(lakes, reference, tmp_path / name)
    sample, census = (
        (tmp_path / n / "assessment.methods.md").read_text() for n in ("sample", "census")
    )
    for fact in ("200 points", "(133 in land and 67 in lake)", "83.3 %", "@article{olofsson"):
        assert fact in sample
    assert f"with b.tif at all {np.sum(MAPPED != 255):,} pixels" in census
    assert not any(word in census for word in ("Olofsson", "interval", "The model was Random"))


@pytest.mark.parametrize(("share", "meaning"), [(0.04, "may be higher"), (0.8, "says little")])
def test_a_little_trained_ground_does_not_void_an_accuracy(share, meaning):
    assert f"its accuracy here {meaning}" in _trained_in_words(share, has_rest=True)


def test_a_series_has_the_methods_of_what_was_done(tmp_path, cli):
    write_years(tmp_path, [LAKE, LAKE, hidden(LAKE, np.s_[:35]), LAKE])
    methods = tmp_path / "series.methods.md"
    cryobench.series(tmp_path, min_observed=0.9, skip=["2004-08-01"], keep=["2002-08-01"])
    for fact in (
        *(
            "4 dates from 2001-08-01 to 2004-08-01",
            "at least 90 %",
            "as mapped",
            "except 2002-08-01",
        ),
        *("leaves out 2003-08-01 (", "2004-08-01 (skipped as asked)"),
    ):
        assert fact in methods.read_text()
    cryobench.series(tmp_path, keep="all")
    assert not any(word in methods.read_text() for word in ("cloud", "front", "orbit"))
    methods.write_text("hers")
    assert (cli("series", tmp_path).status, methods.read_text()) == (2, "hers")
