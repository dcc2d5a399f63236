"""From a name in grid.encoders to the model that it means on one dataset."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from cryobench.config import EncoderSettings, Settings
from cryobench.config.heads import HEAD_KINDS, HEADS, MIRROR, Head, ModelSettings
from cryobench.config.protocols import Fitting, Protocol
from cryobench.config.recipes import RECIPES
from cryobench.core.bands import (
    RGB,
    Channel,
    band_labels,
    canonical,
    describe,
    describe_in_words,
    match_bands,
    match_groups,
    with_wavelengths,
)
from cryobench.core.errors import SettingsError, unknown
from cryobench.datasets.declaration import Dataset, View
from cryobench.models.encoders.declaration import Anatomy, Departure, Encoder, Weights, is_users
from cryobench.models.encoders.registry import encoder_names, find_encoder, select_forms
from cryobench.models.remembering import remembered
from cryobench.models.weights import given_sha256

MOST_TAPS = 4
# An option of this name is the size of a pixel on the ground, in metres.
RESOLUTION = "resolution"
# The settings by which a user decides what an encoder is fed.
TOLD = {"bands", "band_map", "normalisation"}
# `weights` is one of these, or else a path.
WEIGHT_WORDS = ("pretrained", "random")


@dataclass(frozen=True)
class Setup:
    """An encoder and its head as they are used on one dataset, whatever the protocol.

    `encoder` is one variant, with the taps, options and statistics in force. It has no weights if
    they are to be random; `freezable` says that it is a pretrained model all the same.
    `awaits_resolution` says that the data's pixel size is to fill its option of that name.
    """

    encoder: Encoder
    head: Head
    has_own_head: bool
    channels: tuple[Channel, ...]
    freezable: bool
    normalisation: str
    left_out: tuple[str, ...]
    awaits_resolution: bool
    is_widened: bool
    # Each band of the dataset in words, if its sensor's numbers would mislead.
    band_labels: tuple[str, ...] = ()

    @property
    def is_baseline(self) -> bool:
        """This is the U-Net that the report holds the others against."""
        return self.encoder.is_baseline and self.head is MIRROR and not self.freezable

    @property
    def is_bare_function(self) -> bool:
        """It is a user's function, with no weights that cryobench knows of."""
        return bool(self.encoder.source_files) and not self.freezable

    @property
    def seen(self) -> str:
        """The bands that the encoder gets, in words."""
        labels = self.band_labels
        seen = describe_in_words(self.channels, labels) if labels else describe(self.channels)
        return seen + ("; first layer widened" if self.is_widened else "")

    def fitting(self, protocol: Protocol) -> Fitting:
        return self.encoder.fitting or protocol.fitting

    def head_under(self, settings: Settings) -> Head:
        """Where a recipe's choices may have changed the study's."""
        return self.head if self.has_own_head else HEADS[settings.head]

    @cached_property
    def anatomy(self) -> Anatomy:
        """Unless it is declared, finding it out loads torch."""

        def look() -> Anatomy:
            from cryobench.models.segmenter import anatomy

            return anatomy(encoder)

        if (encoder := self.encoder).anatomy:
            return encoder.anatomy
        # A user's code may change under one name.
        if is_users(encoder):
            return look()
        return Anatomy(*remembered(look, "anatomy", repr(encoder.trial_config())))


@dataclass(frozen=True)
class GridEncoder:
    """A name in grid.encoders, with the recipe and the user's settings for it checked."""

    label: str
    forms: list[Encoder]
    width: int
    head: Head
    has_own_head: bool
    settings: EncoderSettings
    departure: Departure
    recipe: str
    true_resolution: bool

    @classmethod
    def of(cls, name: str, study: Settings, root: Path) -> Self:
        """`root` is the folder at which the study's relative paths start."""
        settings = study.encoders.get(name, EncoderSettings())
        if settings.base not in (None, name) and (name in encoder_names() or ":" in name):
            raise SettingsError(
                f"{name} is another encoder's name; choose a new one for {settings.base}"
            )
        base = settings.base or name
        encoder = find_encoder(base, root, settings.options, study.resolved.get(base, ""))
        _check_options(encoder, settings.options)
        if encoder.fitting and (
            idle := settings.model_dump(exclude_defaults=True).keys() - {"base"}
        ):
            raise SettingsError(f"{encoder.name} is no network, and takes no `{min(idle)}`")
        forms = select_forms(encoder, settings.variant)
        if settings.bands == "all":
            _check_widening(forms, settings)
        if settings.weights not in WEIGHT_WORDS:
            given = _given_weights(settings.weights, root, study.resolved.get(settings.weights))
            forms = [replace(form, weights=given) for form in forms]
        slots = list(dict.fromkeys(band for form in forms for band in form.bands or ()))
        for slot in settings.band_map or ():
            if canonical(slot) not in map(canonical, slots):
                raise SettingsError(f"band_map: {unknown('band', slot, slots or ['none'])}")
        is_random = settings.weights == "random" and any(f.weights or f.source_files for f in forms)
        label = f"{name} (random weights)" if is_random else name
        departure = encoder.recipes.get(study.recipe, Departure())
        true_resolution = study.rules_in_force.true_resolution
        own, width = _own_head(encoder, settings.head), encoder_width(encoder, study.model)
        head = own or HEADS[study.head], bool(own)
        return cls(label, forms, width, *head, settings, departure, study.recipe, true_resolution)

    def set_up(self, dataset: Dataset) -> Setup:
        view = dataset.view_under(self.recipe)
        preferred = [form for form in self.forms if form.variant == view.variants.get(form.name)]
        form, channels = max(
            ((form, self._channels(form, dataset, view)) for form in preferred or self.forms),
            key=lambda choice: _coverage(choice[1]),
        )
        if self._would_widen(dataset, view, channels):
            widened = self.settings.model_copy(update={"bands": "all"})
            return replace(self, settings=widened).set_up(dataset)
        if not _coverage(channels)[0]:
            raise SettingsError(
                f"{self.label} would see only zeros on {dataset.name}: {_remedy(form, dataset)}"
            )
        normalisation: str = self.settings.normalisation
        if normalisation == "pretraining":
            channels = self._with_statistics(form, channels)
        elif view.mean:
            normalisation = "published"
            channels = tuple(
                c if c.index is None else _standardised(c, view.mean[c.index], view.std[c.index])
                for c in channels
            )
        encoder = replace(
            form,
            taps=self._taps(form),
            statistics=form.statistics if normalisation == "pretraining" else None,
            options={**form.options, **self.settings.options},
            weights=None if self.settings.weights == "random" else form.weights,
        )
        if form.source_files or (form.weights and form.weights.path):
            trial = replace(encoder.trial_config(), width=self.width)
            if form.bands is None and not form.by_wavelength:
                trial = replace(trial, bands=tuple(channel.name for channel in channels))
            encoder = replace(encoder, trial=trial)
        seen = {channel.source for channel in channels}
        takes_all = form.by_wavelength and _own_bands(form, view) is None
        left_out = tuple(band for band in dataset.bands if takes_all and band not in seen)
        misleads = dataset.common_bands != dataset.bands
        is_open = RESOLUTION in form.options.keys() - self.settings.options
        return Setup(
            encoder,
            self.head,
            self.has_own_head,
            channels,
            freezable=bool(
                form.weights or (form.source_files and self.settings.weights == "random")
            ),
            normalisation=normalisation,
            left_out=left_out,
            awaits_resolution=is_open and (self.true_resolution or form.needs_resolution),
            is_widened=self.settings.bands == "all",
            band_labels=tuple(band_labels(dataset.bands, dataset.meanings) if misleads else ()),
        )

    def _would_widen(self, dataset: Dataset, view: View, channels: tuple[Channel, ...]) -> bool:
        """A recipe that widens shows an RGB encoder every band, unless it is told which to show."""
        is_told = view.band_map or self.departure.band_map or self.settings.model_fields_set & TOLD
        is_rgb = all(form.bands == RGB for form in self.forms)
        unseen = set(dataset.bands) - {channel.source for channel in channels}
        widens = RECIPES[self.recipe].widens or self.forms[0].fitting
        return bool(widens and is_rgb and unseen and not is_told)

    def _channels(self, form: Encoder, dataset: Dataset, view: View) -> tuple[Channel, ...]:
        if self.settings.bands == "all":
            offered = dict(zip(dataset.common_bands, dataset.bands, strict=True))
            return match_bands(dataset.common_bands, dataset.bands, offered)
        rewiring: Mapping[str, str | None] = (
            self.departure.band_map if self.settings.band_map is None else self.settings.band_map
        )
        if form.groups:
            return match_groups(form.groups, dataset.bands, view.band_map, rewiring)
        wanted = form.bands or _own_bands(form, view)
        channels = match_bands(wanted, dataset.bands, view.band_map, rewiring)
        return with_wavelengths(channels, view.wavelengths) if form.by_wavelength else channels

    def _taps(self, form: Encoder) -> tuple[int, ...]:
        taps = self.settings.taps
        if taps is None:
            return self.departure.taps or form.taps
        if not form.depth:
            raise SettingsError(f"{self.label}: the taps of {form.name} cannot be changed")
        if len(taps) > MOST_TAPS or list(taps) != sorted(taps) or taps[-1] >= form.depth:
            raise SettingsError(
                f"{self.label}: taps must be 1 to {MOST_TAPS} of the blocks 0 to {form.depth - 1} "
                f"of {form.title}, in rising order; found {list(taps)}"
            )
        return taps

    def _with_statistics(self, form: Encoder, channels: tuple[Channel, ...]) -> tuple[Channel, ...]:
        if form.statistics is None or form.bands is None:
            raise SettingsError(
                f"{self.label}: {form.title} declares no pre-training statistics. "
                "Use `normalisation: dataset`"
            )
        pairs = zip(form.statistics.mean, form.statistics.std, strict=True)
        moments = dict(zip(form.bands, pairs, strict=True))
        return tuple(_standardised(channel, *moments[channel.name]) for channel in channels)


def encoder_width(encoder: Encoder, model: ModelSettings) -> int:
    """What its builder is given."""
    return model.unet_width if encoder.is_half_a_unet else model.decoder_channels


def _own_head(encoder: Encoder, named: str | None) -> Head | None:
    """Half a U-Net stays a U-Net unless its own block says otherwise, so that `model.head`
    cannot turn the baseline into something else."""
    if encoder.fitting:
        return HEAD_KINDS[encoder.fitting.heads[0]]
    if encoder.is_half_a_unet and named in (None, MIRROR.name):
        return MIRROR
    return HEADS[named] if named else None


def _check_options(encoder: Encoder, options: Mapping[str, float]) -> None:
    for option, value in options.items():
        if option not in encoder.options:
            raise SettingsError(unknown("option", option, encoder.options or ["none"]))
        if (valid := encoder.choices.get(option)) and value not in valid:
            raise SettingsError(
                f"options.{option} is a whole number from {valid[0]} to {valid[-1]}, not {value:g}"
            )
        if option == RESOLUTION and encoder.needs_resolution and value <= 0:
            raise SettingsError(f"options.{option} is a pixel's side in metres, not {value:g}")


def _check_widening(forms: Sequence[Encoder], settings: EncoderSettings) -> None:
    if any(form.bands != RGB for form in forms):
        raise SettingsError(
            f"`bands: all` is for encoders of red, green and blue, and {forms[0].name} is not one"
        )
    if settings.band_map is not None or settings.normalisation == "pretraining":
        raise SettingsError(
            "`bands: all` takes the dataset's bands as they are, so it goes with neither "
            "`band_map` nor `normalisation: pretraining`"
        )


def _given_weights(typed: str, root: Path, sha256: str | None) -> Weights:
    """A pod is told the `sha256`, and finds the weights in the store by that."""
    path = root / Path(typed).expanduser()
    if not (sha256 := sha256 or given_sha256(path)):
        raise SettingsError(
            f"weights is {', '.join(WEIGHT_WORDS)} or a path, and there is no checkpoint or "
            f"exported model at {path}"
        )
    return Weights(typed, path=str(path), sha256=sha256)


def _standardised(channel: Channel, mean: float, std: float) -> Channel:
    return channel.model_copy(update={"mean": float(mean), "std": float(std)})


def _own_bands(form: Encoder, view: View) -> tuple[str, ...] | None:
    return view.own_bands.get(form.name, view.own_bands.get(""))


def _coverage(channels: tuple[Channel, ...]) -> tuple[int, int]:
    """The best variant uses the most bands, and then has the fewest channels of zeros."""
    filled = sum(channel.index is not None for channel in channels)
    return filled, filled - len(channels)


def _remedy(form: Encoder, dataset: Dataset) -> str:
    has = ", ".join(dataset.bands)
    if form.bands is None:
        return (
            f"no wavelength is known for {has}. Give them in micrometres in the dataset's block, "
            f"as in wavelengths: {{{dataset.bands[0]}: 0.665}}"
        )
    slot = "B4" if "B4" in form.bands else form.bands[0]
    return (
        f"it takes {', '.join(form.bands)}, and the dataset has {has}. Drop the encoder, or say in "
        f"the dataset's block which band stands in, as in band_map: {{{slot}: {dataset.bands[0]}}}"
    )
