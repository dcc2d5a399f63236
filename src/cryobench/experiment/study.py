"""A study: checked settings, the folder that their paths start at, and the store."""

import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Self

from numpy.typing import ArrayLike

from cryobench.config import Settings, load_settings
from cryobench.config.protocols import FROZEN, PROTOCOLS, Protocol
from cryobench.config.recipes import Decision
from cryobench.config.training import TrainSettings
from cryobench.core.bands import (
    FLIPS_FALSIFY,
    WAVELENGTHS,
    band_kind,
    canonical,
    may_flip,
    may_scale,
)
from cryobench.core.diagnostics import Diagnostic
from cryobench.core.errors import SettingsError, bullets, unknown
from cryobench.datasets.declaration import Dataset
from cryobench.datasets.manifest import Manifest
from cryobench.datasets.registry import available_datasets, under_rules
from cryobench.experiment.decisions import Hardware, earlier_trainings, hardware_of
from cryobench.experiment.names import encoder_names
from cryobench.experiment.setups import GridEncoder, Setup
from cryobench.metrics.confusion import Scores, scores
from cryobench.models.encoders.declaration import Encoder
from cryobench.storage import Store, open_store
from cryobench.training.records import TrainingRecord

NO_ATTENTION = "adapters go on the linear layers of attention, and it has none"
NOT_FROZEN = (
    "it trains in full under every protocol, since its `weights` names no checkpoint to freeze"
)

Setups = dict[tuple[str, str], Setup]


@dataclass(frozen=True)
class Study:
    """What every stage is given: the settings, with each name resolved, and the store.

    `datasets` and `entries` are those of grid.datasets and grid.encoders, and `setups` are by
    dataset and encoder. `unadaptable` are the pretrained encoders that the grid would give
    adapters, but that have no attention. `shortlist` has the encoders that the recipe picked, if
    the grid named none. `params` and `overrides` are as the user typed them, for the commands that
    the report suggests.
    """

    settings: Settings
    root: Path
    store: Store
    datasets: dict[str, Dataset]
    entries: list[GridEncoder]
    setups: Setups
    unadaptable: list[str]
    shortlist: tuple[Decision, ...] = ()
    # By dataset, where its labels ask for other encoders than the shortlist's.
    own_shortlists: Mapping[str, tuple[Decision, ...]] = field(default_factory=dict)
    # The datasets of chosen labels whose user has held none out.
    uncut: frozenset[str] = frozenset()
    # Within `run`, where the later stages need not look at the files again.
    is_just_ingested: bool = False
    params: Path | None = None
    overrides: tuple[str, ...] = ()

    @classmethod
    def from_file(cls, params: Path, overrides: Sequence[str] = ()) -> Self:
        study = cls.from_settings(load_settings(params, overrides), params.parent)
        return replace(study, params=params, overrides=tuple(overrides))

    @classmethod
    def from_settings(cls, settings: Settings, root: Path) -> Self:
        """Check every name and pairing, without reading pixels or touching the store."""
        root = root.resolve()
        problems: list[str] = []
        datasets = _datasets(settings, root, problems)
        settings, shortlist = _with_shortlist(settings, datasets, problems)
        entries = _entries(settings, root, problems)
        setups = _setups(entries, datasets, problems)
        problems += _mismatches(settings, datasets, setups)
        unadaptable = [] if problems else _unadaptable(settings, setups, problems)
        _refuse(problems)
        store = open_store(settings.store, root, settings.s3)
        return cls(settings, root, store, datasets, entries, setups, unadaptable, shortlist)

    def as_ingested(self, manifest_of: Callable[[str], Manifest | None]) -> Self:
        """With each band meaning what ingest found, and with models that suit the labels. Until
        then the bands are told from the first file's name, and a pod has no files."""
        datasets, uncut, own = dict(self.datasets), set(), {}
        suited = self.shortlist and self.settings.recipe_in_force.suited
        for name, dataset in self.datasets.items():
            if manifest := manifest_of(name):
                if dataset.glance and manifest.origin:
                    datasets[name] = replace(dataset, meanings=manifest.origin.meanings)
                if manifest.has_chosen_labels and _is_ours_to_cut(dataset, manifest):
                    uncut.add(name)
                if suited and (picked := tuple(pkgutil.resolve_name(suited)(manifest))):
                    own[name] = picked
        if (datasets, uncut, own) == (self.datasets, self.uncut, self.own_shortlists):
            return self
        problems: list[str] = []
        settings, entries = self.settings, self.entries
        if own:
            names = (d.value for name in datasets for d in own.get(name, self.shortlist))
            settings = _with_encoders(settings, names)
            entries = _entries(settings, self.root, problems)
        setups = _setups(entries, datasets, problems)
        _refuse(problems)
        return replace(
            self,
            settings=settings,
            datasets=datasets,
            entries=entries,
            setups=setups,
            uncut=frozenset(uncut),
            own_shortlists=own,
        )

    def encoders_of(self, dataset: str) -> list[str]:
        """The labels of those that the grid has for it."""
        picked = [own.value for own in self.own_shortlists.get(dataset, self.shortlist)]
        named = zip(self.settings.grid.encoders, self.encoders, strict=True)
        return [label for name, label in named if not picked or name in picked]

    @cached_property
    def encoders(self) -> list[str]:
        """Each one's label in the tables, which says so if its weights are random."""
        return [entry.label for entry in self.entries]

    @cached_property
    def names(self) -> dict[str, str]:
        """What people call each encoder, by its label."""
        return encoder_names({entry.label: entry.forms[0].name for entry in self.entries})

    @cached_property
    def hardware(self) -> Hardware:
        """Only a recipe that decides by it asks for it."""
        return hardware_of(self.settings, self.store)

    def encoder_of(self, dataset: str, label: str) -> Encoder:
        return self.setups[dataset, label].encoder

    def scores(self, counts: ArrayLike) -> Scores:
        """Of a confusion matrix, by this study's rules."""
        return scores(counts, self._skips_absent)

    @cached_property
    def _skips_absent(self) -> bool:
        return self.settings.rules_in_force.skip_absent_classes

    @cached_property
    def earlier_trainings(self) -> list[TrainingRecord]:
        """Those that an earlier version of the recipe left in the store, unless it upgrades."""
        keeps = self.settings.recipe_in_force.adapts and not self.settings.upgrade
        return earlier_trainings(self.store) if keeps else []

    @cached_property
    def protocols(self) -> list[Protocol]:
        grid, usual = self.settings.grid, self.settings.recipe_in_force.protocol
        if "protocols" in grid.model_fields_set or not usual:
            return [PROTOCOLS[name] for name in grid.protocols]
        # An earlier version took a grid without protocols for `frozen`.
        names = {setup.encoder.name for setup in self.setups.values()}
        trained = {
            spec.model.trained
            for spec in (record.spec for record in self.earlier_trainings)
            if spec.model.encoder.name in names and not spec.data.fixed_windows
            # Either sets it apart from the paper's.
            if spec.optimisation.average or spec.optimisation.decay == "cosine"
        }
        can_freeze = any(setup.freezable for setup in self.setups.values())
        was_frozen = FROZEN.trained in trained if can_freeze else bool(trained)
        return [FROZEN if was_frozen else PROTOCOLS[usual]]

    @property
    def exclusions(self) -> list[Diagnostic]:
        """Which cells the grid names and does not have, and why."""
        return [
            Diagnostic("excluded", f"{encoder} is left out of {protocol}: {reason}", encoder)
            for protocol in self.protocols
            for encoder in self.encoders
            if (reason := self.reason_to_leave_out(encoder, protocol))
        ]

    def reason_to_leave_out(self, encoder: str, protocol: Protocol) -> str:
        """Empty if the grid has that encoder under that protocol."""
        if protocol.trained == "adapters" and encoder in self.unadaptable:
            return NO_ATTENTION
        setup = self.setups[next(iter(self.datasets)), encoder]
        return "" if setup.freezable else setup.fitting(protocol).needs_pretraining

    @property
    def diagnostics(self) -> list[Diagnostic]:
        """What the user should know before anything is trained."""
        found = [
            Diagnostic(
                "no wavelength",
                f"{encoder} leaves out {', '.join(setup.left_out)} of {dataset}, for lack of a "
                "wavelength. Give one in micrometres under the dataset's `wavelengths`",
                encoder,
            )
            for (dataset, encoder), setup in self.setups.items()
            if setup.left_out
        ]
        if any(p.trained != "all" and not p.fitting.needs_pretraining for p in self.protocols):
            bare = {
                name: None for (_, name), setup in self.setups.items() if setup.is_bare_function
            }
            found += (Diagnostic("not frozen", f"{name}: {NOT_FROZEN}", name) for name in bare)
        idle = (Diagnostic("idle setting", message) for message in self._idle_settings())
        return [*found, *self.exclusions, *idle]

    @property
    def _scales_terrain(self) -> bool:
        augment = self.settings.train.augment
        is_given = "scale_terrain" in augment.model_fields_set
        return augment.scale_terrain if is_given else self.settings.recipe_in_force.adapts

    def _idle_settings(self) -> Iterator[str]:
        """What the user has set, and will have no effect."""
        train, augment = self.settings.train, self.settings.train.augment
        if train.steps and train.epochs != TrainSettings().epochs:
            yield "train.steps sets the length of a training, so train.epochs is not used"
        for name, dataset in self.datasets.items():
            bands = dataset.meanings or dataset.bands
            if (augment.flips or self.settings.inference.flips) and not may_flip(bands):
                yield f"{name} is never flipped: {FLIPS_FALSIFY}"
            if augment.scale and not (may_scale(bands) or self._scales_terrain):
                yield f"{name} is never scaled: that would falsify its terrain"
            unnamed = [band for band in bands if band_kind(band) == "other"]
            if unnamed and (augment.gain or augment.offset or augment.speckle):
                yield (
                    f"{name}: no gain, offset or speckle is given to {', '.join(unnamed)}, since "
                    "the name does not say what the band measures"
                )


def _is_ours_to_cut(dataset: Dataset, manifest: Manifest) -> bool:
    is_told = dataset.split.val or dataset.split.test or dataset.split.folds
    return not is_told and all(tile.found_in == "train" for tile in manifest.tiles)


def _refuse(problems: list[str]) -> None:
    if problems:
        raise SettingsError(bullets("the settings cannot be used", problems))


def _datasets(settings: Settings, root: Path, problems: list[str]) -> dict[str, Dataset]:
    available, found = available_datasets(settings), {}
    for name in settings.grid.datasets:
        if name not in available:
            problems.append(f"grid.datasets: {unknown('dataset', name, available)}")
            continue
        dataset = under_rules(available[name], settings.rules_in_force)
        found[name] = replace(dataset, meanings=dataset.glance(root)) if dataset.glance else dataset
    return found


def _with_shortlist(
    settings: Settings, datasets: dict[str, Dataset], problems: list[str]
) -> tuple[Settings, tuple[Decision, ...]]:
    """With the recipe's encoders, if the grid names none."""
    grid, recipe = settings.grid, settings.recipe_in_force
    if grid.encoders:
        return settings, ()
    if not recipe.shortlist:
        problems.append("grid.encoders is missing. Name some, or let `recipe: best` choose them")
        return settings, ()
    picked = tuple(pkgutil.resolve_name(recipe.shortlist)(list(datasets.values())))
    return _with_encoders(settings, (own.value for own in picked)), picked


def _with_encoders(settings: Settings, names: Iterable[str]) -> Settings:
    grid = settings.grid.model_copy(update={"encoders": tuple(dict.fromkeys(names))})
    return settings.model_copy(update={"grid": grid})


def _entries(settings: Settings, root: Path, problems: list[str]) -> list[GridEncoder]:
    """Blocks outside the grid are checked too: a misspelt name would otherwise do nothing."""
    classed = [name for c in settings.cluster.gpu_classes.values() for name in c.encoders]
    found = {}
    for name in dict.fromkeys([*settings.grid.encoders, *settings.encoders, *classed]):
        try:
            found[name] = GridEncoder.of(name, settings, root)
        except SettingsError as error:
            where = "grid.encoders" if name in settings.grid.encoders else "cluster.gpu_classes"
            where = f"encoders.{name}" if name in settings.encoders else where
            problems.append(f"{where}: {error}")
    return [entry for name, entry in found.items() if name in settings.grid.encoders]


def _setups(
    entries: list[GridEncoder], datasets: dict[str, Dataset], problems: list[str]
) -> Setups:
    found = {}
    for entry, dataset in product(entries, datasets.values()):
        try:
            found[dataset.name, entry.label] = entry.set_up(dataset)
        except SettingsError as error:
            problems.append(str(error))
    return found


def _mismatches(settings: Settings, datasets: dict[str, Dataset], setups: Setups) -> Iterator[str]:
    """Settings that do not suit the grid's datasets and encoders."""
    known = {canonical(c.name) for setup in setups.values() for c in setup.channels}
    known |= WAVELENGTHS.keys()
    for name, dataset in datasets.items():
        for band in dataset.view.band_map:
            if canonical(band) not in known:
                yield f"datasets.{name}.band_map: {unknown('band', band, sorted(known))}"
    for setup, name in product(setups.values(), settings.grid.protocols):
        head = setup.fitting(PROTOCOLS[name]).head(setup.head)
        if settings.train.batch_size < head.smallest_batch:
            yield (
                f"train.batch_size: the {head.name} head needs at least {head.smallest_batch}, "
                f"found {settings.train.batch_size}"
            )
    is_all_untrained = setups and not any(s.freezable or s.encoder.fitting for s in setups.values())
    for name in settings.grid.protocols:
        if PROTOCOLS[name].fitting.needs_pretraining and is_all_untrained:
            yield f"grid.protocols: {name} needs a pretrained encoder, and grid.encoders has none"
    if isinstance(weighted := settings.train.class_weights, dict):
        classes = {name: None for dataset in datasets.values() for name in dataset.classes}
        for name in weighted:
            if name not in classes:
                yield f"train.class_weights: {unknown('class', name, classes)}"


def _unadaptable(settings: Settings, setups: Setups, problems: list[str]) -> list[str]:
    """A protocol with adapters that no encoder can take is added to `problems`."""
    adapting = [name for name in settings.grid.protocols if PROTOCOLS[name].trained == "adapters"]
    if not adapting:
        return []
    pretrained = {encoder: setup for (_, encoder), setup in setups.items() if setup.freezable}
    found = [encoder for encoder, setup in pretrained.items() if not setup.anatomy.has_attention]
    if len(found) == len(pretrained):
        why = f" ({', '.join(found)}: {NO_ATTENTION})" if found else ""
        problems.append(
            f"grid.protocols: {adapting[0]} needs a pretrained transformer, and grid.encoders has "
            f"none{why}. Add one, or use finetune"
        )
    return found
