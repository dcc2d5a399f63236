"""The datasets that a study can name."""

from cryobench.config import Settings
from cryobench.datasets.builtin import BUILT_IN
from cryobench.datasets.declaration import Dataset
from cryobench.datasets.folders import folder_dataset


def available_datasets(settings: Settings | None = None) -> dict[str, Dataset]:
    """The user's declaration wins, so that a new built-in name never breaks a study."""
    declared = settings.datasets if settings else {}
    return BUILT_IN | {name: folder_dataset(name, block) for name, block in declared.items()}
