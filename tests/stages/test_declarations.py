"""A new recipe or way of fitting is a declaration: no shared code has to know of it."""

from cryobench.config.heads import LIGHT
from cryobench.config.protocols import PROTOCOLS, Fitting, Protocol
from cryobench.config.recipes import RECIPES, Decision, Recipe, Rules
from cryobench.experiment.fitting import on_crops

fitted = []


def one_batch(facts):
    yield Decision("train.batch_size", len(facts.tiles), "they all fit")


def as_many_steps(facts):
    yield Decision("train.steps", facts.decided["train.batch_size"] + 1, "one more")


RULES = one_batch, as_many_steps


def noting(store, job, device, speed):
    fitted.append(job.key)
    return on_crops(store, job, device, speed)


def test_a_recipes_own_rules_decide_and_build_on_what_the_user_set(study, monkeypatch):
    monkeypatch.setitem(RECIPES, "whole", Recipe(Rules(), data_rules=f"{__name__}:RULES"))
    study.change(recipe="whole")
    for overrides, batch, reason in (
        ([], 4, "you set it"),
        (["--set", "train=null"], 8, "they all fit"),
    ):
        plan = study.plan(*overrides)
        choices = [(own["setting"], own["value"], own["reason"]) for own in plan["choices"][1:]]
        assert choices == [
            ("train.batch_size", batch, reason),
            ("train.steps", batch + 1, "one more"),
        ]
        assert plan["steps_left"] == batch + 1


def test_a_way_of_fitting_brings_its_own_fitter_schedule_head_and_words(study, monkeypatch):
    fitting = Fitting(
        "sketches",
        f"{__name__}:noting",
        tag="sketch",
        steps="lora.rank",
        obeys=("batch_size", "crop"),
        heads=(LIGHT.kind,),
        warning="A sketch is rough.",
    )
    monkeypatch.setitem(PROTOCOLS, "sketch", Protocol("sketch", "all", fitting))
    study.change(grid={"protocols": ["sketch"]}, train={"dice": 1}, lora={"rank": 5})
    said = study.run()
    job, [row] = study.results()[0].chosen, study.table()
    assert fitted == [job.key]
    assert (job.record.history.steps, job.spec.optimisation.dice, row["head"]) == (5, 0, "light")
    assert "lakes/unet sketch, lr 0.01" in said.err
    assert "A sketch is rough." in said.out
