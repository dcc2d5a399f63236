"""Trainings that an earlier version's `best` finished stay a study's results, until it upgrades.

Today's rules would give them other keys. So their stored choices stand in for the rules, wherever
those choices, with the settings as they are now, give a stored training's very key.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from cryobench.config.recipes import Decision
from cryobench.core.diagnostics import Diagnostic
from cryobench.core.text import few
from cryobench.experiment.data import IngestedDataset
from cryobench.experiment.grid import Training, cells, trainings
from cryobench.experiment.jobs import Job, make_job, obeyed
from cryobench.experiment.study import Study
from cryobench.models.spec import TrainingSpec
from cryobench.models.weights import StoredWeights
from cryobench.storage.migrations import choices_of_first_best

KEPT = "an earlier version chose it"


class EarlierChoices:
    """Seeds, rates and folds of one model all keep the earlier choices if one of them does, since
    they are pooled and averaged."""

    def __init__(self, study: Study) -> None:
        self._study = study
        self._matches: dict[tuple[Training, str], tuple[Decision, ...]] = {}

    def job(self, training: Training, data: IngestedDataset, weights: StoredWeights | None) -> Job:
        """By the earlier choices if there are any, and otherwise by today's rules."""
        study = self._study
        if study.earlier_trainings and not training.fitting.on_pixels:
            every = trainings(study, cells(study, training.dataset))
            alike = [other for other in every if _model(other) == _model(training)]
            for other in sorted(alike, key=lambda t: (t != training, t.part != training.part)):
                if (key := (other, weights.file if weights else "")) not in self._matches:
                    self._matches[key] = self._match(other, data, weights)
                if kept := self._matches[key]:
                    return make_job(study, training, data, weights, kept)
        return make_job(study, training, data, weights)

    def _match(
        self, training: Training, data: IngestedDataset, weights: StoredWeights | None
    ) -> tuple[Decision, ...]:
        study, settings = self._study, self._study.settings
        today = make_job(study, training, data, weights)
        length_is_chosen = not ({"epochs", "steps"} & settings.train.model_fields_set)
        for record in study.earlier_trainings:
            if _subject(record.spec) != _subject(today.spec):
                continue
            sizes = study.hardware.name, min(data.tile_shape), len(today.tiles)
            choices = choices_of_first_best(record.spec.model_dump(), *sizes)
            if not length_is_chosen:
                choices.pop("train.steps", None)
            decisions = (Decision(*own, KEPT).unless_given(settings) for own in choices.items())
            kept = obeyed(decisions, training.fitting)
            if make_job(study, training, data, weights, kept).key == record.spec.key != today.key:
                return kept
        return ()


def _subject(spec: TrainingSpec) -> object:
    """What no recipe chooses."""
    return spec.data.train, spec.model.encoder.name, spec.optimisation.seed, spec.optimisation.lr


def _model(training: Training) -> Training:
    return replace(training, seed=0, lr=0, part=None)


def is_kept(job: Job) -> bool:
    return any(decision.reason == KEPT for decision in job.decisions)


def earlier_rules(jobs: Iterable[Job]) -> Iterator[Diagnostic]:
    """Says so, and how to upgrade, if some of these keep earlier choices."""
    if kept := {f"{job.training.dataset}/{job.training.encoder}" for job in jobs if is_kept(job)}:
        yield Diagnostic(
            "earlier rules",
            f"The choices of an earlier `best` are kept for {few(sorted(kept), 3)}, and newer "
            "rules exist. To train by those, add `upgrade: true` to the settings",
        )
