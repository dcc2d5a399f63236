"""The methods for a paper, made from the records of what was run."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain

from cryobench.config import FolderSettings
from cryobench.config.heads import HEAD_KINDS
from cryobench.config.protocols import Protocol
from cryobench.config.schema import changed_settings
from cryobench.config.training import AugmentSpec
from cryobench.core.bands import describe_in_words
from cryobench.core.text import count
from cryobench.datasets.declaration import SPLITS
from cryobench.datasets.manifest import Manifest
from cryobench.evaluation.metrics import FRONT_ERROR, METRICS, Metric
from cryobench.evaluation.results import Result
from cryobench.experiment.data import IngestedDataset
from cryobench.experiment.earlier import is_kept
from cryobench.experiment.jobs import Job
from cryobench.experiment.names import how_trained
from cryobench.experiment.setups import Setup
from cryobench.experiment.study import Study
from cryobench.exporting.choosing import Pick
from cryobench.metrics.intervals import FEWEST_GROUPS, FEWEST_SCENES
from cryobench.render.references import Citations
from cryobench.render.tables import markdown
from cryobench.render.words import distinct, listed

_TRAINED = {
    "head": "the encoder is kept as published and only its head is trained",
    "adapters": "only the head and small adapters in the encoder are trained",
    "all": "every weight is trained",
    None: "the masks are made by another tool",
}
_DECAYS = {
    "stepped": "fell tenfold at 60 % and at 90 % of the steps",
    "cosine": "fell along a cosine",
}
# What the rules alter, but for absent classes, which go with the score.
_RULES = {
    "equal_pixels": "every model was trained on as many labelled pixels",
    "true_resolution": "an encoder that takes a resolution was told the real one",
    "separate_scenes": "chips that name their scene were split by scene",
    "whole_scenes": "each test pixel counted once",
}
_FAMILIES = ("resnet", "dinov2", "convnext", "swin", "vit")
FOLDS_FLATTER = (
    "One fold's validation scenes are another's test, so the score of a model that was picked "
    "among several is slightly optimistic."
)
_HEADS = {"upernet": "UPerNet", "unet": "U-Net"}
_LIBRARIES = {"timm": "library:timm", "hf": "library:transformers"}


def _how_trained(protocol: Protocol) -> str:
    return protocol.fitting.description or _TRAINED[protocol.trained]


def _past(text: str) -> str:
    return text.replace(" is ", " was ").replace(" are ", " were ")


def _but_frozen(jobs: Sequence[Job]) -> str:
    has_frozen = any(job.spec.optimisation.frozen_layers for job in jobs)
    return " outside a few frozen layers" * has_frozen


def protocol_gloss(protocol: Protocol) -> str:
    """What the end of a model's name means, for a reader who has not met encoders and heads."""
    part = {"head": "only the last layers", "adapters": "small add-ons"}
    meaning = protocol.fitting.gloss or f"trains {part.get(str(protocol.trained), 'all layers')}"
    search = " at the best of several learning rates" * protocol.searches_rate
    return f"“{how_trained(protocol)}” {meaning}{search}"


def protocol_in_words(
    protocol: Protocol, fraction: float, jobs: Sequence[Job], setup: Setup | None = None
) -> str:
    """What a newcomer needs to know of a leaderboard's protocol, or of one model under it."""
    what = _how_trained(protocol) + _but_frozen(jobs)
    few = f", from {100 * fraction:g} % of the training tiles" * (fraction < 1)
    if setup and setup.encoder.fitting:
        return setup.encoder.fitting.description + few
    if setup and not setup.freezable:
        what = "it has no pretrained weights, so all of it learns from your labels"
    search = ", at the best of several learning rates" * protocol.searches_rate
    return what + few + search


def _networks(results: Sequence[Result]) -> list[Result]:
    return [result for result in results if not result.jobs[0].training.fitting.on_pixels]


def _training_sentences(results: Sequence[Result], cited: Citations) -> Iterator[str]:
    """One account for each set of trainings that shared their settings."""
    accounts: dict[str, list[Job]] = {}
    by_kind: dict[tuple[object, ...], list[Job]] = {}
    for job in (job for result in _networks(results) for job in result.jobs):
        kind = job.training.dataset, job.training.fitting, job.inference, is_kept(job)
        by_kind.setdefault(kind, []).append(job)
    for jobs in by_kind.values():
        accounts.setdefault(_account(jobs, cited), []).extend(jobs)
    called = {r.cell.encoder: r.cell.called for r in _networks(results)}
    for account, jobs in accounts.items():
        kinds = distinct(job.training.fitting.noun for job in jobs)
        where = f" on {listed(distinct(j.training.dataset for j in jobs))}" * (len(accounts) > 1)
        names = distinct(called[job.training.encoder] for job in jobs)
        where = f" of {listed(names)}" * (len(names) < len(called)) + where
        yield f"{listed(kinds).capitalize()}{where} {account}"
    seeds = distinct(str(result.cell.seed) for result in results)
    yield f"The random {'seeds were' if len(seeds) > 1 else 'seed was'} {listed(seeds)}."


def _account(jobs: Sequence[Job], cited: Citations) -> str:
    def either(fact: Callable[[Job], float]) -> str:
        """Empty if it is zero for all."""
        values = [f"{value:,g}" for value in sorted(set(map(fact, jobs)))]
        if values == ["0"]:
            return ""
        return f"{values[0]} to {values[-1]}" if len(values) > 2 else listed(values, "or")

    def part(text: str, fact: Callable[[Job], float]) -> str:
        return text.format(value) if (value := either(fact)) else ""

    first = jobs[0].spec.optimisation
    length = f"{either(lambda job: job.spec.optimisation.epochs)} epochs"
    length += f" ({either(lambda job: job.steps)} steps)"
    loss = "cross-entropy" + " weighted by class" * bool(first.class_weights)
    if first.dice:
        times = f"{first.dice:g} times " * (first.dice != 1)
        loss += f" plus {times}the Dice loss{cited.of('method:dice')}"
    schedule = part("rose over {} % of the steps and ", lambda j: 100 * j.spec.optimisation.warmup)
    if (factor := either(lambda job: job.spec.optimisation.encoder_lr_factor)) != "1":
        schedule = f"was {factor} times as high in the encoder, {schedule or 'and '}"
    varied = distinct(
        part(own.words, partial(_amount, name)) for name, own in AugmentSpec.declared().items()
    )
    crops = "fixed windows" if jobs[0].spec.data.fixed_windows else "random crops"
    crops += " of labelled ground" * jobs[0].spec.data.labelled_crops
    crops += part(" ({} % aimed at rare classes)", lambda job: 100 * job.spec.data.rare_crops)
    interval = either(lambda job: job.spec.optimisation.eval_interval)
    kept = f"Validation came every {interval} epochs, and the weights with its best mIoU were kept"
    kept = kept if interval else "The last weights were kept"
    kept += part(
        ", from a moving average over {} % of the steps",
        lambda job: 100 * job.spec.optimisation.average,
    )
    kept += part(
        ", stopping after {} validations with no gain", lambda job: job.spec.optimisation.patience
    )
    inference = jobs[0].inference
    precision = listed(distinct(job.record.precision for job in jobs), "or")
    mapped = distinct(
        [
            f"overlapped by {100 * inference.overlap:g} %" * bool(inference.overlap),
            "were averaged over flips and turns" * inference.flips,
        ]
    )
    return (
        f"took {length} in batches of {either(lambda job: job.spec.optimisation.batch_size)} "
        f"{crops}, with {listed(varied) if varied else 'no augmentation'}. It minimised {loss} "
        f"with AdamW{cited.of('method:adamw')} and a weight decay of {first.weight_decay:g}, in "
        f"{precision}. The rate {schedule}{_DECAYS[first.decay]}. {kept}."
        + (f" In prediction, windows {listed(mapped)}." if mapped else "")
    )


def _amount(augmentation: str, job: Job) -> float:
    declared = AugmentSpec.declared()[augmentation]
    return declared.as_shown(getattr(job.spec.data.augment, augmentation))


def pixel_size_in_words(data: IngestedDataset) -> str:
    """Such as "10 m" or "20 to 30 m". Empty if it is not known."""
    sides = [side for side in data.pixel_sides if side]
    if not data.pixel_metres:
        return ""
    if max(sides) <= 1.02 * min(sides):
        return f"{data.pixel_metres:g} m"
    return f"{float(f'{min(sides):.3g}'):g} to {float(f'{max(sides):.3g}'):g} m"


def bands_seen(setup: Setup, manifest: Manifest) -> str:
    """What an encoder gets, by the dataset's own bands, as in "red (B3), blue as zeros"."""
    # A manifest with no origin does not know whose its band numbers are.
    labels = (not manifest.origin and setup.band_labels) or manifest.band_labels
    return describe_in_words(setup.channels, labels) + "; first layer widened" * setup.is_widened


class Methods:
    """The methods behind some results. They are Markdown, and `cited` has what they cite."""

    def __init__(self, study: Study, results: Sequence[Result]) -> None:
        self._study, self._results, self.cited = study, results, Citations()
        self._data = {r.cell.dataset: r.data for r in results if r.data}
        self._trained = [result for result in results if result.jobs]
        self._jobs = [job for r in results for job in r.jobs]

    def of_study(self) -> str:
        if not self._jobs:
            return "No model has been trained yet.\n"
        return self._text(self._scores())

    def of_export(self, picked: Pick, is_calibrated: bool) -> str:
        jobs, by, among = picked.jobs, picked.by, picked.among
        how = f"the best of {among:,} by {by.title if by else 'mIoU'} on validation"
        how = f"chosen among {among:,} by {picked.chosen_by}" if picked.is_default else how
        sentences = [
            f"This model was {how if among > 1 else 'the only one considered for export'}.",
            *([by.definition] if by and by.definition else []),
            *[FOLDS_FLATTER] * bool(among > 1 and jobs[0].data.manifest.folds),
        ]
        if picked.is_refit and not picked.results[0].is_cross_validated:
            steps = listed([f"{n:,}" for n in sorted({job.steps for job in jobs})], "or")
            length = f", for {steps} steps" * (not jobs[0].training.fitting.on_pixels)
            sentences.append(f"It was then trained again on all labels{length}.")
        if len(jobs) > 1:
            sentences.append(f"It averages the probabilities of {len(jobs)} models.")
        if is_calibrated:
            source = self.cited.of("method:calibration")
            sentences.append(f"Its probabilities were calibrated by temperature scaling{source}.")
        if not picked.results[0].is_at_points:
            sentences.append(
                "The 95 % intervals of its area bias are from a jackknife over independent groups "
                f"of held-out scenes, and need {FEWEST_GROUPS} with the class."
            )
        return self._text(sentences)

    def _text(self, scores: Iterable[str]) -> str:
        """Paragraphs on the data, the models, their scores and the software."""
        data = (own for name, data in self._data.items() for own in self._dataset(name, data))
        synthetic = ["All scenes were synthetic."] * self._study.settings.report.synthetic
        training = chain(self._protocols(), _training_sentences(self._trained, self.cited))
        parts = chain(synthetic, data), self._models(), training, scores, self._software()
        return "\n\n".join(filter(None, (markdown(" ".join(own)) for own in parts))) + "\n"

    def _dataset(self, name: str, data: IngestedDataset) -> Iterator[str]:
        manifest, pixel = data.manifest, pixel_size_in_words(data)
        source = self.cited.of(f"dataset:{name}") if data.dataset.card else ""
        block = self._study.settings.datasets.get(name)
        cite = isinstance(block, FolderSettings) and block.cite
        imagery = self.cited.as_declared(*cite.imagery, is_own=True) if cite else ""
        labels = self.cited.as_declared(*cite.labels, is_own=True) if cite else ""
        sensors = manifest.origin.sensors if manifest.origin else ()
        yield (
            f"The dataset {name}{source} has {f'{listed(sensors)} ' if sensors else ''}images"
            f"{imagery} with the "
            f"{'band' if len(manifest.bands) == 1 else 'bands'} {listed(manifest.band_labels)}"
            f"{f' and pixels of {pixel}' if pixel else ''}. Its labels{labels} have the "
            f"classes {listed(manifest.classes)}."
        )
        if (
            formulas := manifest.origin
            and manifest.origin.derivation
            and manifest.origin.derivation.formulas
        ):
            yield f"Its derived bands were {listed(list(map(str, formulas)))}."
        scenes = [len({tile.scene for tile in manifest.split(split)}) for split in SPLITS]
        if data.has_chosen_labels:
            yield (
                "Its labels were chosen points, lines or areas. The classes' shares of the ground "
                "were estimated from the unlabelled pixels."
            )
        if data.is_tested_at_points:
            yield "It was scored only by the share of held-out labels that was mapped right."
        if any(r.is_cross_validated for r in self._results if r.cell.dataset == name):
            places = count(len({tile.group for tile in manifest.tiles}), "place")
            yield f"All labels were trained on, and their {places} were held out in turn to score."
        elif manifest.folds:
            gap = f", with a gap of {manifest.gap} px around test blocks" * bool(manifest.gap)
            yield (
                f"Its {manifest.in_words(scenes[2])} were cross-validated in {manifest.folds} "
                f"folds{gap}, and the folds' tests were pooled."
            )
        else:
            cut = {tile.split for tile in manifest.tiles if tile.split != tile.found_in}
            given = data.dataset.split
            ways = {"date": "by the latest dates", "strips": "at an end of the ground"}
            how = ways.get(manifest.cut_by, f"at random with seed {given.seed}")
            hows = distinct("by name" if getattr(given, s) else how for s in SPLITS[1:] if s in cut)
            yield (
                f"Of its {manifest.in_words(sum(scenes))}, {scenes[0]:,} were for training, "
                f"{scenes[1]:,} for validation and {scenes[2]:,} for testing"
                + (f"; the split was made {listed(hows)}." if hows else ".")
            )
        for found in data.diagnostics:
            # Advice on what to type is for the author, who has it in the report.
            facts = re.sub(r"\. (?:(?!\. )[^`])*`.*", "", found.message).replace("`", "")
            yield f"A caveat: {facts.rstrip('.')}."

    def _models(self) -> Iterator[str]:
        names, by_encoder = self._study.names, dict[str, list[Job]]()
        for job in self._jobs:
            by_encoder.setdefault(job.training.encoder, []).append(job)
        yield from (self._model(names[n], jobs) for n, jobs in by_encoder.items())
        by_view: dict[str, list[str]] = {}
        for dataset, data in self._data.items():
            by_bands: dict[str, list[str]] = {}
            for name in by_encoder:
                bands = bands_seen(self._study.setups[dataset, name], data.manifest)
                by_bands.setdefault(bands.partition("; ")[0], []).append(names[name])
            seen = "; ".join(f"{listed(own)} saw {bands}" for bands, own in by_bands.items())
            by_view.setdefault(seen, []).append(dataset)
        yield from (f"On {listed(datasets)}, {seen}." for seen, datasets in by_view.items())
        setups = {n: self._study.setups[j.training.dataset, n] for n, [j, *_] in by_encoder.items()}
        theirs = [names[n] for n, setup in setups.items() if setup.normalisation == "pretraining"]
        given = [name for name, data in self._data.items() if data.dataset.view.mean]
        yield (
            "Bands were standardised with the mean and standard deviation of the training split"
            + (f", or the published ones for {listed(given)}" if given else "")
            + (f", but with the statistics of pre-training for {listed(theirs)}" if theirs else "")
            + "."
        )

    def _model(self, name: str, jobs: Sequence[Job]) -> str:
        encoder, weights = jobs[0].encoder, jobs[0].weights
        library, _, own = encoder.name.partition(":")
        subjects = [f"encoder:{encoder.name}"] * (not encoder.package)
        if library in _LIBRARIES:
            # "vit" must not take in MobileViT, nor "swin" its second version.
            families = (f for f in _FAMILIES if re.search(rf"(^|/){f}(\d|[_-]|$)", own.lower()))
            subjects = [*(f"family:{family}" for family in families), _LIBRARIES[library]]
        source = self.cited.of(*subjects) or self.cited.as_declared(encoder.citation)
        start = "pretrained weights" if weights else "random weights"
        if library in _LIBRARIES and encoder.weights and not encoder.weights.path:
            start += f" ({own})"
        if weights and weights.ancestor:
            start = f"a model trained on {weights.ancestor.dataset}"
        if encoder.fitting:
            formulas = ", or ".join(distinct(job.formula for job in jobs))
            formulas = formulas and "by fold: " * bool(jobs[0].training.fold) + formulas
            what = _past(encoder.fitting.description)
            return f"For {name}{source}, {what}{f': {formulas}' if formulas else ''}."
        kinds = {(HEAD_KINDS[j.spec.model.head.kind].name, j.spec.model.head.width) for j in jobs}
        heads = [
            f"{_HEADS.get(kind, kind)} head{self.cited.once(f'head:{kind}')}"
            + f" of width {width}" * bool(width)
            for kind, width in sorted(kinds)
        ]
        windows = listed(distinct("{} x {}".format(*j.spec.model.window) for j in jobs), "or")
        larger = [job.spec.model.larger_window for job in jobs]
        if sizes := distinct("{} x {}".format(*own) for own in larger if own):
            windows += f" px, or in prediction {listed(sizes, 'or')}"
        frozen = distinct(kind for job in jobs for kind in job.spec.optimisation.frozen_layers)
        specs = [job.spec.model.encoder for job in jobs]
        taps = distinct(", ".join(str(tap + 1) for tap in spec.taps) for spec in specs)
        options = (f"a {k} of {v:g}" for spec in specs for k, v in spec.options.items())
        variants = " or ".join(distinct(spec.variant for spec in specs))
        parts = [
            *[f"its {variants} variant"] * bool(variants),
            *[f"features from the blocks {' or '.join(taps)}"] * bool(taps),
            *distinct(option.replace("_", " ") for option in options),
            *["a first layer widened to all bands"] * any(spec.is_widened for spec in specs),
            *(f"frozen {kind.replace('_', ' ')} layers" for kind in frozen),
            f"the {listed(heads, 'or')}",
            f"windows of {windows} px",
        ]
        return f"{name}{source} started from {start}, and had {listed(parts)}."

    def _protocols(self) -> Iterator[str]:
        cells: dict[Protocol, list[Result]] = {}
        for result in _networks(self._trained):
            cells.setdefault(result.cell.protocol, []).append(result)
        ways: dict[tuple[str, str], list[str]] = {}
        for protocol, own in cells.items():
            rates = [f"{lr:g}" for lr in dict.fromkeys(t.lr for r in own for t in r.candidates)]
            shares = sorted({result.cell.fraction for result in own})
            rate = f"a learning rate of {rates[0]}"
            if len(rates) > 1:
                rate = f"the best on validation of the learning rates {listed(rates)}"
            if any(result.pruned for result in own):
                rate += f", found by successive halving{self.cited.of('method:halving')}"
            if shares != [1]:
                percent = listed([f"{100 * share:g} %" for share in shares], "or")
                rate += f", on a stratified {percent} of the training tiles"
            jobs = [job for result in own for job in result.jobs]
            what = f"every weight was trained{_but_frozen(jobs)}"
            if any(job.training.trained != "all" for job in jobs):
                what = _past(_how_trained(protocol))
            if adapters := next(filter(None, (job.spec.model.adapters for job in jobs)), None):
                source = self.cited.of("method:lora")
                what += f", at rank {adapters.rank} and alpha {adapters.alpha:g}{source}"
            ways.setdefault((how_trained(protocol.plain or protocol), what), []).append(rate)
        for (word, what), rates in ways.items():
            opening = f"In the models called “{word}”, {what}" if len(ways) > 1 else what
            yield f"{opening[0].upper()}{opening[1:]}, with {'; and again with '.join(rates)}."
        if in_full := distinct(
            result.cell.called
            for result in _networks(self._trained)
            if result.jobs[0].training.trained != result.cell.protocol.trained
        ):
            yield f"With no pretrained weights, {listed(in_full)} always trained in full."

    def _scores(self) -> Iterator[str]:
        settings, results = self._study.settings, self._results
        if all(result.is_at_points for result in results):
            return
        absent = " that the split has" * settings.rules_in_force.skip_absent_classes
        yield (
            "Any choice among models was made on validation. The score is the mean intersection "
            f"over union (mIoU) of the classes{absent}, from pixel counts pooled over the test "
            "scenes."
        )
        if self._applies(FRONT_ERROR):
            source = self.cited.of("method:fronts")
            yield (
                f"Calving fronts were scored by their mean distance error{source}, together with "
                "the number of missed fronts, which that error leaves out."
            )
        if len(self._trained) > len(self._data) and any(
            d.manifest.folds for d in self._data.values()
        ):
            yield FOLDS_FLATTER
        used = (m for m in METRICS if not m.is_auxiliary and self._applies(m))
        yield from distinct(metric.definition for metric in used)
        yield from self._intervals()
        if entered := distinct(r.cell.encoder for r in results if not r.cell.protocol.trained):
            yield f"The masks of {listed(entered)} were made elsewhere, and scored in the same way."
        if missing := sum(result.status != "done" for result in results):
            yield f"Of {count(len(results), 'model')} that were planned, {missing:,} had no score."

    def _applies(self, metric: Metric) -> bool:
        return not all(map(metric.why_not, self._data.values()))

    def _intervals(self) -> Iterator[str]:
        settings = self._study.settings
        tested = {r.cell.dataset: r.data for r in self._results if r.scores and r.data}
        has_seeds = len(settings.grid.seeds) > 1
        if enough := [
            f"{data.test_places:,} in {name}"
            for name, data in tested.items()
            if not data.few_places
        ]:
            yield (
                "The 95 % intervals are from a jackknife over the independent groups of test "
                f"scenes ({listed(enough)}), with Student's t"
                f"{' and the variance between seeds added' * has_seeds}. Those of differences "
                "between models are paired, and allow for the number of comparisons by "
                f"Bonferroni's method{self.cited.of('method:bonferroni')}."
            )
        if any(len(data.test_groups) >= FEWEST_SCENES for data in tested.values()):
            how = "and Student's t with the variance between seeds added"
            if not has_seeds:
                how = f"as expanded percentiles{self.cited.of('method:bootstrap')}"
            yield (
                "The benchmark's own interval, which takes scenes as independent and gives no "
                f"verdict here, is from a paired bootstrap with {settings.report.draws:,} draws, "
                f"{how}."
            )
        for name, data in tested.items():
            if data.few_places:
                yield f"The results on {name} hold for these places only: {data.few_places}."
            if data.has_leak:
                yield f"Because of its leak, no difference on {name} was tested for significance."

    def _software(self) -> Iterator[str]:
        settings = self._study.settings
        recipe = (
            "published protocol" if settings.recipe == "paper" else f"“{settings.recipe}” recipe"
        )
        yield (
            f"Models were trained and scored with cryobench{self.cited.of('software')}, an "
            f"independent implementation of Cryo-Bench{self.cited.of('benchmark')}, by its {recipe}"
            f"{', with the changes that are described here' * bool(changed_settings(settings))}."
        )
        if rules := distinct(map(_RULES.get, settings.rules_in_force.names)):
            yield f"Unlike in the published protocol, {listed(rules)}."
        machines = [job.record.machine for job in self._jobs]
        versions = [
            f"{name} {listed(distinct(machine.versions.get(name) for machine in machines), 'or')}"
            + (self.cited.of("library:torch") if name == "torch" else "")
            for name in distinct(name for machine in machines for name in machine.versions)
        ]
        devices = listed(distinct(machine.device for machine in machines))
        yield f"Training ran on {devices}{f', with {listed(versions)}' if versions else ''}."
        data = [f"{own.version[:10]} of {name}" for name, own in self._data.items()]
        yield f"It used data version {listed(data)}."
