"""The settings of a study: their schema, and how params.yaml becomes one."""

from cryobench.config.loading import load_settings, settings_from_json, settings_to_json
from cryobench.config.schema import ClusterSettings, EncoderSettings, FolderSettings, Settings

__all__ = [
    "ClusterSettings",
    "EncoderSettings",
    "FolderSettings",
    "Settings",
    "load_settings",
    "settings_from_json",
    "settings_to_json",
]
