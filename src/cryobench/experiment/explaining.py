"""Every choice that a study's recipe makes, with its reason, for `plan`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from cryobench.config.recipes import Decision
from cryobench.experiment.grid import Training
from cryobench.experiment.jobs import make_job
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.study import Study


def explained(ledger: Ledger, among: Sequence[Training]) -> list[dict[str, Any]]:
    """As JSON-ready values. `dataset` is None for a choice that holds for the whole study."""
    study = ledger.study
    if not study.settings.recipe_in_force.adapts:
        return []
    presets = [d.unless_given(study.settings) for d in study.settings.recipe_in_force.presets]
    hardware = Decision("hardware", *study.hardware)
    found = [{"dataset": None, "only_for": "", **d._asdict()} for d in (hardware, *presets)]
    for name in study.datasets:
        own = [training for training in among if training.dataset == name]
        found += [{"dataset": name, **row} for row in _of_dataset(ledger, own)]
    return found


def _of_dataset(ledger: Ledger, own: Sequence[Training]) -> Iterator[dict[str, Any]]:
    """Folds and shares of the labels often agree, and then share a row with the first reason."""
    takers: dict[str, dict[Any, list[tuple[Training, Decision]]]] = defaultdict(dict)
    for training in own:
        data = ledger.data(training.dataset)
        made = make_job(ledger.study, training, data, None).decisions if data else ()
        for decision in (*made, *_bands(ledger.study, training)):
            takers[decision.setting].setdefault(decision.value, []).append((training, decision))
    for by_value in takers.values():
        for pairs in by_value.values():
            yield {"only_for": _in_common([t for t, _ in pairs], own), **pairs[0][1]._asdict()}


def _bands(study: Study, training: Training) -> Iterator[Decision]:
    setup = study.setups[training.dataset, training.encoder]
    if setup.is_widened:
        yield Decision("bands", "all", "an encoder of red, green and blue would miss the others")


def _in_common(some: Sequence[Training], every: Sequence[Training]) -> str:
    """What sets these trainings apart from the rest, in words."""

    def traits(training: Training) -> tuple[str, ...]:
        fold = f"fold {training.part + 1}" if isinstance(training.part, int) else ""
        return training.encoder, f"{100 * training.fraction:g} % of tiles", fold

    theirs, anyones = (zip(*map(traits, group), strict=True) for group in (some, every))
    return "; ".join(
        ", ".join(dict.fromkeys(values))
        for values, all_values in zip(theirs, anyones, strict=True)
        if set(values) != set(all_values)
    )
