"""An entry of grid.encoders, with the recipe and the user's settings applied, on a dataset."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from cryobench.config import EncoderSettings, Settings
from cryobench.core.bands import Channel, canonical, match_bands, with_wavelengths
from cryobench.core.errors import SettingsError, unknown
from cryobench.datasets.declaration import Dataset, View
from cryobench.models.encoders.declaration import Departure, Encoder
from cryobench.models.encoders.registry import encoder_names, find_encoder, select_forms

MOST_TAPS = 4
# An option of this name is the size of a pixel on the ground, in metres.
RESOLUTION = "resolution"


@dataclass(frozen=True)
class Setup:
    """`encoder` is one variant, with the taps, options and statistics in force. It has no weights
    if they are to be random; `freezable` says that it is a pretrained model all the same.
    `awaits_resolution` says that the data's pixel size is to fill its option of that name."""

    encoder: Encoder
    channels: tuple[Channel, ...]
    freezable: bool
    normalisation: str
    left_out: tuple[str, ...]
    awaits_resolution: bool


@dataclass(frozen=True)
class GridEncoder:
    label: str
    forms: list[Encoder]
    settings: EncoderSettings
    departure: Departure
    recipe: str
    true_resolution: bool

    @classmethod
    def of(cls, name: str, study: Settings) -> Self:
        settings = study.encoders.get(name, EncoderSettings())
        if settings.base not in (None, name) and (name in encoder_names() or ":" in name):
            raise SettingsError(
                f"{name} is another encoder's name; choose a new one for {settings.base}"
            )
        encoder = find_encoder(settings.base or name)
        forms = select_forms(encoder, settings.variant)
        for option in settings.options:
            if option not in encoder.options:
                raise SettingsError(unknown("option", option, encoder.options or ["none"]))
        slots = list(dict.fromkeys(band for form in forms for band in form.bands or ()))
        for slot in settings.band_map or ():
            if canonical(slot) not in map(canonical, slots):
                raise SettingsError(f"band_map: {unknown('band', slot, slots or ['none'])}")
        is_random = settings.weights == "random" and any(form.weights for form in forms)
        label = f"{name} (random weights)" if is_random else name
        departure = encoder.recipes.get(study.recipe, Departure())
        true_resolution = study.rules_in_force.true_resolution
        return cls(label, forms, settings, departure, study.recipe, true_resolution)

    def set_up(self, dataset: Dataset) -> Setup:
        view = dataset.recipes.get(self.recipe, dataset.view)
        preferred = [form for form in self.forms if form.variant == view.variants.get(form.name)]
        form, channels = max(
            ((form, self._channels(form, dataset, view)) for form in preferred or self.forms),
            key=lambda choice: _coverage(choice[1]),
        )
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
        seen = {channel.source for channel in channels}
        takes_all = form.by_wavelength and _own_bands(form, view) is None
        left_out = tuple(band for band in dataset.bands if takes_all and band not in seen)
        awaits = self.true_resolution and RESOLUTION in form.options.keys() - self.settings.options
        return Setup(encoder, channels, bool(form.weights), normalisation, left_out, awaits)

    def _channels(self, form: Encoder, dataset: Dataset, view: View) -> tuple[Channel, ...]:
        rewiring: Mapping[str, str | None] = (
            self.departure.band_map if self.settings.band_map is None else self.settings.band_map
        )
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
        moments = zip(channels, form.statistics.mean, form.statistics.std, strict=True)
        return tuple(_standardised(*triple) for triple in moments)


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
