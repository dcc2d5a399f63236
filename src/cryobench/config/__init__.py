"""The settings of a study: their schema, and how params.yaml becomes one."""

from cryobench.config.cluster import ClusterSettings
from cryobench.config.datasets import FolderSettings, SplitSettings
from cryobench.config.loading import load_settings, settings_from_json, settings_to_json
from cryobench.config.schema import (
    EncoderSettings,
    PinSettings,
    S3Settings,
    Settings,
    WandbSettings,
)

__all__ = [
    "ClusterSettings",
    "EncoderSettings",
    "FolderSettings",
    "PinSettings",
    "S3Settings",
    "Settings",
    "SplitSettings",
    "WandbSettings",
    "load_settings",
    "settings_from_json",
    "settings_to_json",
]
