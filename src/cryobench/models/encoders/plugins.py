"""Encoders from other packages, found through the `cryobench.encoders` entry point group."""

import inspect
import sys
from dataclasses import replace
from importlib.metadata import EntryPoint, entry_points

from cryobench.core.errors import SettingsError, reason_for
from cryobench.core.hashing import content_key
from cryobench.models.encoders.blame import as_theirs
from cryobench.models.encoders.declaration import Encoder

GROUP = "cryobench.encoders"


def plugin_names() -> list[str]:
    """Imports none of them, so a broken plug-in troubles only the studies that name it."""
    return sorted(entry_points(group=GROUP).names)


def load_plugin(name: str) -> Encoder:
    entry, *rivals = {point.value: point for point in entry_points(group=GROUP, name=name)}.values()
    if rivals:
        raise SettingsError(f"both {entry.value} and {rivals[0].value} provide the encoder {name}")
    try:
        encoder = entry.load()
    except Exception as error:
        raise SettingsError(
            f"the plug-in {name} ({entry.value}) cannot be imported: {reason_for(error)}"
        ) from error
    if not isinstance(encoder, Encoder) or encoder.name != name:
        raise SettingsError(f"{entry.value} must be a cryobench.Encoder whose name is '{name}'")
    return replace(
        encoder,
        build=as_theirs(encoder.build, "build", name),
        convert=encoder.convert and as_theirs(encoder.convert, "convert", name),
        version=encoder.version or _source_key(entry, encoder),
        package=f"{entry.dist.name} {entry.dist.version}" if entry.dist else "",
    )


def _source_key(entry: EntryPoint, encoder: Encoder) -> str:
    """So that editing a plug-in reruns its cells, and old scores are not shown for new code."""
    modules = {entry.module, getattr(encoder.build, "__module__", None) or entry.module}
    try:
        return content_key([inspect.getsource(sys.modules[name]) for name in sorted(modules)])
    except (OSError, TypeError, KeyError) as error:
        raise SettingsError(
            f"the source of {entry.value} cannot be read, so give the Encoder a `version`"
        ) from error
