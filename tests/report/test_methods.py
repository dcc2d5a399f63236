"""methods.md and references.bib."""

import re
from types import SimpleNamespace

import pytest

from cryobench.core.bands import RGB, band_labels, match_bands
from cryobench.core.diagnostics import Diagnostic
from cryobench.datasets.builtin import BUILT_IN as DATASETS
from cryobench.experiment.study import Study
from cryobench.exporting.methods import Methods, bands_seen
from cryobench.models.encoders.catalogue import BUILT_IN as ENCODERS
from cryobench.render.references import NOT_CHECKED, Citations, known_works
from tests.support.latex import compiled, run_tex
from tests.support.scoring import evaluate
from tests.support.studies import LAKES


def keys_in(bibtex):
    return set(re.findall(r"^@\w+\{(\w+),", bibtex, re.MULTILINE))


def test_the_text_says_what_was_run_and_the_file_holds_what_it_cites(finished):
    text = (finished.store / "report/methods.md").read_text()
    for fact in (
        "Cryo-Bench (Kaushik et al., 2026)",
        "by its published protocol, with the changes that are described here",
        "“frozen”, the encoder was kept as published and only its head was trained, with a",
        "UPerNet head (Xiao et al., 2018) of width 24",
        "Of its 13 scenes, 8 were for training, 2 for validation and 3 for testing",
        "pixels of 10 m",
        "test_resnet saw red (B4), green (B3), blue (B2)",
        "the learning rates 0.01 and 0.001",
        "6 epochs (6 or 12 steps) in batches of 4 random crops, with no augmentation",
        "Validation came every 3 epochs",
        "The results on lakes hold for these places only: the test is 3 scenes",
    ):
        assert fact in text
    assert not re.search(r"\b(train|model|rules)\.\w|lr_search|few_shot|finetune|cell|`", text)
    cited = {key for key, work in known_works().items() if work["cited_as"] in text}
    assert keys_in((finished.store / "report/references.bib").read_text()) == cited
    assert "dunn1961" not in " ".join(cited)


@pytest.mark.parametrize(
    ("bands", "landsat", "seen"),
    [
        ("red green blue nir", "B3 B2 B1 B4", "red (B3), green (B2), blue (B1)"),
        ("nir green red", "", "red, green, blue as zeros"),
        ("VV", "", "red from VV, green from VV, blue from VV"),
    ],
)
def test_bands_are_named_as_the_dataset_has_them(bands, landsat, seen):
    channels = match_bands(RGB, bands.split())
    setup = SimpleNamespace(channels=channels, is_widened=False, band_labels=())
    manifest = SimpleNamespace(
        origin=True, band_labels=band_labels(bands.split(), (), landsat.split())
    )
    assert bands_seen(setup, manifest) == seen


def test_the_card_has_the_methods_of_its_own_model(study):
    study.change(
        recipe="best", train={"steps": 8}, grid={"seeds": [0, 1], "protocols": ["finetune"]}
    )
    evaluate(study)
    study.command("export", "--dataset", "lakes", "--ensemble", "-o", study.folder / "model")
    card, job = (study.folder / "model/README.md").read_text(), study.results()[0].chosen
    for fact in (
        "by its “best” recipe",
        f"(8 steps) in batches of {job.spec.optimisation.batch_size}",
        "Dice loss (Milletari et al., 2016)",
        "rose over 10 % of the steps and fell along a cosine",
        "windows overlapped by 12.5 %",
        "averages the probabilities of 2 models",
    ):
        assert fact in card
    assert {"kaushik2026cryobench", "ronneberger2015unet"} < keys_in(card)


def test_every_built_in_is_cited_and_bibtex_reads_them_all(tmp_path):
    cited = Citations()
    for kind, names in (("encoder", ENCODERS), ("dataset", DATASETS)):
        assert {name for name in names if not cited.of(f"{kind}:{name}")} <= {"threshold"}
    cited.of(*(subject for work in known_works().values() for subject in work["about"]))
    assert cited.as_declared("Me & you_2 {2020") == " (Me & you_2 {2020)"
    entries = cited.bibtex().split("\n\n")
    unchecked = sum(not work["checked"] for work in known_works().values()) + 1
    assert sum(NOT_CHECKED in entry for entry in entries) == unchecked
    assert "Me & you_2" in cited.unchecked_note()

    (tmp_path / "references.bib").write_text(cited.bibtex())
    body = r"\nocite{*}\bibliographystyle{plain}\bibliography{references}"
    compiled(tmp_path, body)
    run_tex(tmp_path, "bibtex", "paper")
    compiled(tmp_path, body)
    assert (tmp_path / "paper.bbl").read_text().count(r"\bibitem") == len(entries)


def test_her_sources_are_cited_and_move_no_key(study):
    study.run()
    before = {path for path in study.store.rglob("*") if "report" not in path.parts}
    rgi = "RGI Consortium (2017). Randolph Glacier Inventory 6.0. doi:10.7265/4m1f_gd79"
    other = "RGI Consortium (2017). Technical report"
    study.change(
        datasets={"lakes": LAKES | {"cite": {"imagery": "ESA & *me*", "labels": [rgi, other]}}}
    )
    assert study.work_done_by() == (0, 0)
    assert {path for path in study.store.rglob("*") if "report" not in path.parts} == before
    study.command("export", "--dataset", "lakes", "-o", study.folder / "model", "--force")
    report = study.store / "report"
    card = (study.folder / "model/README.md").read_text()
    paper = (report / "methods.md").read_text() + (report / "references.bib").read_text()
    for text in (card, paper):
        assert r"has images (ESA \& \*me\*) with the bands" in text
        assert "Its labels (RGI Consortium, 2017; RGI Consortium, 2017) have" in text
        assert "howpublished = {" + rgi.replace("_", r"\_") + "},\n}" in text
        assert other in text


def test_a_caveat_keeps_its_fact_and_drops_what_to_type(study):
    study.run()
    [result] = study.results()
    message = "maps by `predict` are its labels. So scores mislead. Set `split.folds`. Then run"
    result.data.diagnostics.append(Diagnostic("made up", message))
    text = Methods(Study.from_file(study.params), [result]).of_study()
    assert "A caveat: maps by predict are its labels. So scores mislead.\n" in text


def test_the_card_says_how_few_it_was_chosen_among(finished):
    def card(*options):
        finished.command("export", "--dataset", "lakes", "-o", finished.folder / "model", *options)
        return (finished.folder / "model/README.md").read_text()

    assert "the best of 8 by mIoU on validation" in card()
    assert "the only one considered" in card("--encoder", "unet", "--protocol", "finetune")
