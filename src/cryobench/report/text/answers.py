"""For each dataset: which model to use, how sure that is, and what to type.

Validation alone picks every model that a command names. Test scores only describe them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cryobench.core.text import count, few
from cryobench.evaluation.results import Result
from cryobench.exporting.card import export_command, model_folder, options_for, predict_command
from cryobench.exporting.choosing import models_exported
from cryobench.exporting.methods import FOLDS_FLATTER, protocol_in_words
from cryobench.metrics.intervals import scene_interval
from cryobench.models.encoders import plugins
from cryobench.render.tables import OF_A_DATASET, OF_A_SCORE
from cryobench.render.words import distinct, duration, listed, with_interval
from cryobench.report.stats.analysis import Analysis, Cost
from cryobench.report.stats.comparisons import OVER_SCENES
from cryobench.report.stats.leaderboard import Contender, Entry
from cryobench.report.text.advice import (
    Line,
    Step,
    cheaper,
    disagreement,
    entered_masks,
    next_steps,
)
from cryobench.report.text.field_scores import errors_in_words
from cryobench.report.text.rankings import miou_interval, within_scale

UNFIT, DOUBTFUL, NO_VERDICT = "Not fit for use", "In doubt", "No verdict"
# With these verdicts, the headline does not tell anyone to use the model.
NOT_TO_USE = {UNFIT: "is not fit for use", DOUBTFUL: "is in doubt", NO_VERDICT: "has no sound test"}
MOST_RIVALS_NAMED = 2


class Verdict(NamedTuple):
    """A verdict in a word or two, its reason, and the figures behind it."""

    verdict: str
    reason: str
    evidence: str = ""


@dataclass(frozen=True)
class Answer:
    """`result` is the cell that `export` takes, and `protocol` says how it was trained.

    `verdict` is how sure the choice is, and `scores` are its test scores, each in a few words.
    """

    dataset: str
    result: Result
    protocol: str
    verdict: str
    scores: str
    lines: list[Line]
    commands: list[str]
    steps: list[Step]
    is_default: bool

    @property
    def headline(self) -> str:
        model = self.result.cell.model
        if self.verdict in NOT_TO_USE:
            why = "the default" if self.is_default else "the best on validation"
            return f"{why}, {model}, {NOT_TO_USE[self.verdict]}"
        return f"use {model}"

    def in_brief(self) -> list[str]:
        """As lines for a terminal."""
        lines = [f"{self.scores}.", *(line.gist for line in self.lines if line.gist)]
        if self.steps:
            lines.append(f"Next, try {listed([step.title for step in self.steps], 'or')}.")
        heading = f"{self.dataset}: {self.headline}."
        return [heading, *(f"    {line}" for line in (*lines, *self.commands))]


def answers(analysis: Analysis) -> list[Answer]:
    """A dataset with no trained model has none."""
    return [
        _answer(analysis, trained[0], trained[1:])
        for contenders in analysis.contenders.values()
        if (trained := [own for own in contenders if own.best.jobs])
    ]


def _answer(analysis: Analysis, chosen: Contender, rivals: Sequence[Contender]) -> Answer:
    result, cell, study = chosen.best, chosen.best.cell, analysis.study
    data, setup = analysis.data[cell.dataset], study.setups[cell.dataset, cell.encoder]
    score = "No test score"
    if found := miou_interval(analysis, Entry([result])):
        marks = OF_A_SCORE * result.flagged + OF_A_DATASET * bool(data.diagnostics)
        score = f"Test mIoU {marks}{with_interval(found, '.1f')}"
        score += f" with seed {cell.seed}" * (len(chosen.entry.results) > 1)
    errors = dict(errors_in_words(data, analysis.measures(result)))
    verdict, reason, evidence = _verdict(analysis, chosen, rivals)
    folder = model_folder(cell.dataset)
    return Answer(
        dataset=cell.dataset,
        result=result,
        protocol=protocol_in_words(cell.protocol, cell.fraction, result.jobs, setup),
        verdict=verdict,
        scores="; ".join([score, *errors]),
        lines=[
            Line("Score", score + _on_what(analysis, chosen, has_rivals=bool(rivals))),
            Line("How sure", f"{verdict}: {reason}. {evidence}".strip(), f"{verdict}: {reason}."),
            *_by_default(analysis, chosen),
            *_formula(analysis, [chosen, *rivals]),
            *([Line("Errors", " ".join(errors.values()))] if errors else []),
            *entered_masks(analysis, chosen),
            *disagreement(analysis, chosen, rivals),
            *_time(result, analysis.cost_of(cell), models_exported(study, result)),
            *cheaper(analysis, chosen, rivals),
        ],
        commands=[
            export_command(study, cell.dataset, folder, *options_for(study, cell)),
            predict_command(study, data, folder, setup.encoder.name.startswith(plugins.PREFIX)),
        ],
        steps=next_steps(analysis, cell.dataset),
        is_default=chosen.overtaken_by is not None,
    )


def _by_default(analysis: Analysis, chosen: Contender) -> Iterator[Line]:
    if rival := chosen.overtaken_by:
        places = analysis.data[rival.best.cell.dataset].validation_places
        lead = analysis.validation_miou(rival.best) - analysis.validation_miou(chosen.best)
        text = (
            f"It is the default, though on validation it is {lead:.1f} behind {rival.name}. With "
            f"only {count(places, 'place')} there, that may be luck. Set `split.folds` to find out."
        )
        yield Line("Why", text, text)


def _formula(analysis: Analysis, contenders: Sequence[Contender]) -> Iterator[Line]:
    """That of the threshold which is best on validation, if there is one."""
    for own in contenders:
        if formulas := distinct(job.formula for job in own.best.jobs):
            score = f" scores {own.best.scores.miou:.1f} on test" if own.best.scores else ""
            by_fold = ", by fold" * (len(formulas) > 1)
            text = f"The best threshold{score}{by_fold}: {'; '.join(formulas)}."
            yield Line("Formula", text, text * (own is contenders[0]))
            return


def _verdict(analysis: Analysis, chosen: Contender, rivals: Sequence[Contender]) -> Verdict:
    result, has_seeds = chosen.best, len(chosen.entry.results) > 1
    data = analysis.data[result.cell.dataset]
    if result.unfit:
        why = "the default" if chosen.overtaken_by else "the best on validation"
        return Verdict(UNFIT, f"it is {why}, and fails on test")
    if data.has_leak:
        return Verdict(
            NO_VERDICT,
            "the audit found a leak into the test, where a model can score by remembering. Mend "
            "the split and run again",
        )
    if not rivals:
        return Verdict("No rival", "it is the only model that has been trained")

    def evidence(rival: Contender) -> str:
        """Against the rival that the verdict turns on."""
        lead = analysis.validation_miou(result) - analysis.validation_miou(rival.best)
        text = f"Against {rival.name}, its lead in mIoU is {lead:+.1f} on validation"
        text += ", between their best seeds" * has_seeds
        if gap := analysis.gap_on_test(chosen, rival):
            text += f". On test{', over all seeds,' * has_seeds} it is {gap.in_words(1)}"
        return f"{text}."

    second = rivals[0]
    gaps = [(rival, gap) for rival in rivals if (gap := analysis.gap_on_test(chosen, rival))]
    if not gaps or gaps[0][0] is not second:
        return Verdict("Not known", "it or the next best lacks a test score", evidence(second))
    if data.few_places:
        higher = [rival for rival, gap in gaps if gap.difference.value < 0]
        there = f"it scores below {_named(higher)}" if higher else "no other model scores higher"
        reason = f"{data.few_places}. There, {there}"
        return Verdict("For these places only", reason, evidence([*higher, second][0]))
    if better := [rival for rival, gap in gaps if gap.verdict == "behind"]:
        return Verdict(DOUBTFUL, f"the test clearly favours {_named(better)}", evidence(better[0]))
    if close := [rival for rival, gap in gaps if not gap.told_apart]:
        reason = f"the test cannot tell it apart from {_named(close)}"
        return Verdict("A close call", reason, evidence(close[0]))
    own = (r for r in analysis.results if r.cell.dataset == result.cell.dataset)
    others = "model that has a score" if any(r.status != "done" for r in own) else "trained model"
    but = "" if has_seeds else ", though with one seed"
    reason = f"it beats every other {others} beyond chance{but}"
    return Verdict("A clear lead", reason, evidence(second))


def _named(rivals: Sequence[Contender]) -> str:
    return few([rival.name for rival in rivals], MOST_RIVALS_NAMED, "; ")


def _on_what(analysis: Analysis, chosen: Contender, has_rivals: bool) -> str:
    """What follows its score."""
    result, mean, has_seeds = chosen.best, chosen.entry.mean, len(chosen.entry.results) > 1
    if not (result.evaluation and result.data):
        return f": {result.reason}."
    manifest = result.data.manifest
    text = f", on {manifest.in_words(len(result.evaluation.scenes))}"
    text += (
        f", each by the one of {manifest.folds} folds that never met it." if manifest.folds else "."
    )
    sampled = analysis.resampled.of_entry(Entry([result]))
    low, high = within_scale(scene_interval(sampled))
    if low is not None and len(sampled[0].without_each) < sampled[0].scenes:
        text += f" {OVER_SCENES.capitalize()}, is {low:.1f} to {high:.1f}."
    if manifest.folds and (has_rivals or has_seeds):
        text += f" {FOLDS_FLATTER}"
    if has_seeds and mean is not None:
        text += f" The mean of its seeds is {mean:.1f}."
    return f"{text} Answering with one class everywhere gets {result.baseline:.1f}."


def _time(result: Result, cost: Cost | None, folds: int) -> Iterator[Line]:
    if result.chosen and cost and cost.mapping_seconds:
        trained_on = result.chosen.record.machine.device
        yield Line(
            "Time",
            f"It trained in {duration(result.train_seconds or 0)}"
            f"{f' on {trained_on}' * (trained_on != cost.device)}, and maps {cost.extent} in about "
            f"{duration(folds * cost.mapping_seconds)} on {cost.device}"
            f"{f' with all {folds} folds' * (folds > 1)}.",
        )
