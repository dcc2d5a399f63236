"""The datasets that a study can name."""

from dataclasses import replace

from cryobench.config import FolderSettings, Settings
from cryobench.core.errors import SettingsError, unknown
from cryobench.datasets.builtin import BUILT_IN
from cryobench.datasets.declaration import Dataset
from cryobench.datasets.folders import folder_dataset


def available_datasets(settings: Settings | None = None) -> dict[str, Dataset]:
    """The user's declaration wins, so that a new built-in name never breaks a study."""
    found = dict(BUILT_IN)
    for name, block in settings.datasets.items() if settings else ():
        if isinstance(block, FolderSettings):
            found[name] = folder_dataset(name, block)
        elif name in BUILT_IN:
            reading = found[name].reading + block.split.model_dump_json(exclude_defaults=True)
            found[name] = replace(found[name], split=block.split, reading=reading)
        else:
            raise SettingsError(
                f"datasets.{name} needs images, masks, bands and classes. `split` is enough only "
                f"for a built-in dataset: {unknown('name', name, BUILT_IN)}"
            )
    return found
