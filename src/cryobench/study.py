"""A study: checked settings, the folder that their paths start at, and the store."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cryobench.bands import Channel, match_bands
from cryobench.config import Settings, load_settings
from cryobench.datasets.declaration import Dataset
from cryobench.datasets.registry import available_datasets
from cryobench.encoders.declaration import Encoder
from cryobench.encoders.registry import find_encoder
from cryobench.errors import SettingsError, bullets, unknown
from cryobench.store import Store, open_store


@dataclass(frozen=True)
class Study:
    """`datasets` and `encoders` are those of the grid."""

    settings: Settings
    root: Path
    store: Store
    datasets: dict[str, Dataset]
    encoders: dict[str, Encoder]

    @classmethod
    def from_file(cls, params: Path, overrides: Sequence[str] = ()) -> Self:
        return cls.from_settings(load_settings(params, overrides), params.parent)

    @classmethod
    def from_settings(cls, settings: Settings, root: Path) -> Self:
        """Check every name and pairing, without reading data or touching the store."""
        problems, datasets, encoders = [], {}, {}
        available = available_datasets(settings)
        for name in settings.grid.datasets:
            if name in available:
                datasets[name] = available[name]
            else:
                problems.append(f"grid.datasets: {unknown('dataset', name, available)}")
        for name in settings.grid.encoders:
            try:
                encoders[name] = find_encoder(name)
            except SettingsError as error:
                problems.append(f"grid.encoders: {error}")

        root = root.resolve()
        study = cls(settings, root, open_store(settings.store, root), datasets, encoders)
        if problems := problems + study._conflicts():
            raise SettingsError(bullets("the settings cannot be used", problems))
        return study

    def channels(self, dataset: str, encoder: str) -> tuple[Channel, ...]:
        declared = self.datasets[dataset]
        return match_bands(self.encoders[encoder].bands, declared.bands, declared.band_map)

    def _conflicts(self) -> list[str]:
        problems = []
        uses_upernet = any(encoder.decoder == "upernet" for encoder in self.encoders.values())
        if uses_upernet and self.settings.train.batch_size < 2:
            problems.append("train.batch_size: UPerNet's batch norm needs at least 2, found 1")
        for dataset in self.datasets.values():
            for encoder in self.encoders:
                channels = self.channels(dataset.name, encoder)
                if all(channel.index is None for channel in channels):
                    problems.append(
                        f"{encoder} would see only zeros on {dataset.name}: it takes "
                        f"{', '.join(c.name for c in channels)}, and the dataset has "
                        f"{', '.join(dataset.bands)}. Drop the encoder, or say which band stands "
                        f"in for which, as in band_map: {{{channels[0].name}: {dataset.bands[0]}}}"
                    )
        return problems
