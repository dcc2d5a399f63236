"""The answer for a dataset whose labels are chosen points: its score there, and what to type."""

from dataclasses import dataclass

from cryobench.evaluation.results import Result
from cryobench.exporting import points
from cryobench.exporting.card import (
    export_command,
    model_folder,
    predict_command,
    suggest_command,
)
from cryobench.exporting.choosing import pick
from cryobench.exporting.methods import protocol_in_words
from cryobench.models.encoders import plugins
from cryobench.report.stats.analysis import Analysis
from cryobench.report.text.advice import Line
from cryobench.report.text.findings import models_in_words


@dataclass(frozen=True)
class PointAnswer:
    """`result` is the cell that `export` takes, and `protocol` says how it was trained."""

    dataset: str
    result: Result
    headline: str
    protocol: str
    lines: list[Line]
    commands: list[str]

    def in_brief(self) -> list[str]:
        """As lines for a terminal."""
        lines = (*(line.gist for line in self.lines if line.gist), *self.commands)
        return [f"{self.dataset}: {self.headline}.", *(f"    {line}" for line in lines)]


def point_answers(analysis: Analysis) -> list[PointAnswer]:
    """A dataset with no trained model has none."""
    trained = (name for name, own in analysis.at_points.items() if any(r.jobs for r in own))
    return [_answer(analysis, name) for name in trained]


def _answer(analysis: Analysis, name: str) -> PointAnswer:
    study, data, folder = analysis.study, analysis.every_data[name], model_folder(name)
    [result] = pick(analysis.ledger, name, {}, ensemble=False, refit=False).results
    cell, setup = result.cell, study.setups[name, result.cell.encoder]
    has_code = setup.encoder.name.startswith(plugins.PREFIX)
    score, trend = points.score_in_words(result), points.whether_more_would_help(result)
    others = (own for own in analysis.at_points[name] if own.jobs and own.cell != cell)
    model = cell.model
    return PointAnswer(
        dataset=name,
        result=result,
        headline=f"the model, {model}, is not fit for use" if result.unfit else f"use {model}",
        protocol=protocol_in_words(cell.protocol, cell.fraction, result.jobs, setup),
        lines=[
            Line("Score", f"{score} {points.how_held_out(result)}", score),
            Line("Areas", points.NO_SAMPLE, points.NO_SAMPLE),
            *[Line("More labels", trend, trend)] * bool(trend),
            *(
                Line("Also tried", f"{name}. {points.score_in_words(own)}")
                for own in others
                for name in models_in_words(analysis, [own.cell])
            ),
        ],
        commands=[
            export_command(study, name, folder),
            predict_command(study, data, folder, has_code),
            suggest_command(study, data, folder, has_code),
        ],
    )
