"""For each dataset: which model to use, how sure that is, and what to type.

Validation alone picks every model that a command names. Test scores only describe them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cryobench.evaluation.results import Result
from cryobench.exporting.card import export_command, model_folder, options_for, predict_command
from cryobench.exporting.methods import FOLDS_FLATTER, protocol_in_words
from cryobench.metrics.intervals import scene_interval
from cryobench.models.encoders import plugins
from cryobench.render.words import duration, listed, with_interval
from cryobench.report.stats.analysis import Analysis
from cryobench.report.stats.comparisons import OVER_SCENES
from cryobench.report.stats.glaciology import Glaciology
from cryobench.report.stats.leaderboard import Contender, Entry
from cryobench.report.text.advice import (
    Remark,
    Step,
    cheaper,
    disagreement,
    entered_masks,
    next_steps,
)
from cryobench.report.text.descriptions import Cost, cost_of
from cryobench.report.text.field_scores import errors_in_words
from cryobench.report.text.findings import OF_A_DATASET, OF_A_SCORE
from cryobench.report.text.rankings import miou_interval
from cryobench.report.text.verdict import DOUBTFUL, NO_VERDICT, UNFIT, verdict_on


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
    remarks: list[Remark]
    commands: list[str]
    steps: list[Step]

    @property
    def headline(self) -> str:
        model = self.result.cell.model
        doubts = {
            UNFIT: "is not fit for use",
            DOUBTFUL: "is in doubt",
            NO_VERDICT: "has no sound test",
        }
        if self.verdict in doubts:
            return f"the best on validation, {model}, {doubts[self.verdict]}"
        return f"use {model}"

    def in_brief(self) -> list[str]:
        """As lines for a terminal."""
        lines = [f"{self.scores}.", *(remark.gist for remark in self.remarks if remark.gist)]
        if self.steps:
            lines.append(f"Next, try {listed([step.title for step in self.steps], 'or')}.")
        heading = f"{self.dataset}: {self.headline}."
        return [heading, *(f"    {line}" for line in (*lines, *self.commands))]


def answers(analysis: Analysis, glaciology: Glaciology, costs: list[Cost]) -> list[Answer]:
    """A dataset with no trained model has none."""
    return [
        _answer(analysis, glaciology, costs, trained[0], trained[1:])
        for contenders in analysis.contenders.values()
        if (trained := [own for own in contenders if own.best.choice])
    ]


def _answer(
    analysis: Analysis,
    glaciology: Glaciology,
    costs: list[Cost],
    chosen: Contender,
    rivals: Sequence[Contender],
) -> Answer:
    result, cell, study = chosen.best, chosen.best.cell, analysis.study
    data, setup = analysis.data[cell.dataset], study.setups[cell.dataset, cell.encoder]
    score = "No test score"
    if found := miou_interval(analysis, Entry([result])):
        marks = OF_A_SCORE * bool(result.cautions) + OF_A_DATASET * bool(data.caveats)
        score = f"Test mIoU {marks}{with_interval(found, '.1f')}"
    errors = dict(errors_in_words(data, glaciology.of(result)))
    verdict, reason, evidence = verdict_on(analysis, chosen, rivals)
    folder = model_folder(cell.dataset)
    return Answer(
        dataset=cell.dataset,
        result=result,
        protocol=protocol_in_words(cell.protocol, cell.fraction, setup.freezable),
        verdict=verdict,
        scores="; ".join([score, *errors]),
        remarks=[
            Remark("Score", score + _on_what(analysis, chosen, has_rivals=bool(rivals))),
            Remark("How sure", f"{verdict}: {reason}. {evidence}".strip(), f"{verdict}: {reason}."),
            *([Remark("Errors", " ".join(errors.values()))] if errors else []),
            *entered_masks(analysis, chosen),
            *disagreement(analysis, glaciology, chosen, rivals),
            *_time(result, cost_of(costs, cell), data.manifest.folds or 1),
            *cheaper(analysis, costs, chosen, rivals),
        ],
        commands=[
            export_command(study, cell.dataset, folder, *options_for(study, cell)),
            predict_command(study, data, folder, setup.encoder.name.startswith(plugins.PREFIX)),
        ],
        steps=next_steps(analysis, cell.dataset),
    )


def _on_what(analysis: Analysis, chosen: Contender, has_rivals: bool) -> str:
    """What follows its score."""
    result, mean, has_seeds = chosen.best, chosen.entry.mean, len(chosen.entry.results) > 1
    if not (result.evaluation and result.data):
        return f": {result.reason}."
    manifest = result.data.manifest
    text = f" with seed {result.cell.seed}" * has_seeds
    text += f", on {manifest.in_words(len(result.evaluation.scenes))}"
    text += (
        f", each by the one of {manifest.folds} folds that never met it." if manifest.folds else "."
    )
    sampled = analysis.resampled.of_entry(Entry([result]))
    _, low, high, *_ = scene_interval(sampled)
    if low is not None and high is not None and len(sampled[0].without_each) < sampled[0].scenes:
        text += f" {OVER_SCENES.capitalize()}, is {max(low, 0):.1f} to {min(high, 100):.1f}."
    if manifest.folds and (has_rivals or has_seeds):
        text += f" {FOLDS_FLATTER}"
    if has_seeds and mean is not None:
        text += f" The mean of its seeds is {mean:.1f}."
    return f"{text} Answering with one class everywhere gets {result.baseline:.1f}."


def _time(result: Result, cost: Cost | None, folds: int) -> Iterator[Remark]:
    if result.chosen and cost and cost.mapping_seconds:
        trained_on = result.chosen.record.machine.device
        yield Remark(
            "Time",
            f"It trained in {duration(result.train_seconds or 0)}"
            f"{f' on {trained_on}' * (trained_on != cost.device)}, and maps {cost.extent} in about "
            f"{duration(folds * cost.mapping_seconds)} on {cost.device}"
            f"{f' with all {folds} folds' * (folds > 1)}.",
        )
