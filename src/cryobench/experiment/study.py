"""A study: checked settings, the folder that their paths start at, and the store."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cryobench.config import Settings, load_settings
from cryobench.core.bands import WAVELENGTHS, canonical
from cryobench.core.errors import SettingsError, bullets, unknown
from cryobench.datasets.declaration import Dataset
from cryobench.datasets.registry import available_datasets
from cryobench.datasets.rules import under_rules
from cryobench.models.setup import GridEncoder, Setup
from cryobench.storage import Store, open_store


@dataclass(frozen=True)
class Study:
    """`datasets` and `encoders` are the grid's, and `setups` are by dataset and encoder.

    An encoder is known by its label in the tables, which says so if its weights are random.
    """

    settings: Settings
    root: Path
    store: Store
    datasets: dict[str, Dataset]
    encoders: list[str]
    setups: dict[tuple[str, str], Setup]

    @classmethod
    def from_file(cls, params: Path, overrides: Sequence[str] = ()) -> Self:
        return cls.from_settings(load_settings(params, overrides), params.parent)

    @classmethod
    def from_settings(cls, settings: Settings, root: Path) -> Self:
        """Check every name and pairing, without reading data or touching the store."""
        available = available_datasets(settings)
        datasets = {
            name: under_rules(available[name], settings.rules_in_force)
            for name in settings.grid.datasets
            if name in available
        }
        problems = [
            f"grid.datasets: {unknown('dataset', name, available)}"
            for name in settings.grid.datasets
            if name not in available
        ]
        labels, setups = [], {}
        # Blocks outside the grid are checked too: a misspelt name would otherwise do nothing.
        classed = [name for c in settings.cluster.gpu_classes.values() for name in c.encoders]
        for name in dict.fromkeys([*settings.grid.encoders, *settings.encoders, *classed]):
            try:
                entry = GridEncoder.of(name, settings)
            except SettingsError as error:
                where = "grid.encoders" if name in settings.grid.encoders else "cluster.gpu_classes"
                where = f"encoders.{name}" if name in settings.encoders else where
                problems.append(f"{where}: {error}")
                continue
            if name in settings.grid.encoders:
                labels.append(entry.label)
                for dataset in datasets.values():
                    try:
                        setups[dataset.name, entry.label] = entry.set_up(dataset)
                    except SettingsError as error:
                        problems.append(str(error))

        taken = {canonical(c.name) for setup in setups.values() for c in setup.channels}
        problems += [
            f"datasets.{name}.band_map: {unknown('band', band, sorted(WAVELENGTHS.keys() | taken))}"
            for name, dataset in datasets.items()
            for band in dataset.view.band_map
            if canonical(band) not in WAVELENGTHS.keys() | taken
        ]
        uses_upernet = any(setup.encoder.decoder == "upernet" for setup in setups.values())
        if uses_upernet and settings.train.batch_size < 2:
            problems.append("train.batch_size: UPerNet's batch norm needs at least 2, found 1")
        if problems:
            raise SettingsError(bullets("the settings cannot be used", problems))
        root = root.resolve()
        return cls(
            settings, root, open_store(settings.store, root, settings.s3), datasets, labels, setups
        )

    @property
    def notes(self) -> list[str]:
        return [
            f"{encoder} leaves out {', '.join(setup.left_out)} of {dataset}, for lack of a "
            "wavelength. Give one in micrometres under the dataset's `wavelengths`"
            for (dataset, encoder), setup in self.setups.items()
            if setup.left_out
        ]
