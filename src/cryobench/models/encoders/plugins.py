"""Encoders that users bring: from other packages' entry points, or as `python:FILE:FUNCTION`.

Declaring a `python:` encoder only reads its source, which is run when a model is built.
"""

import ast
import importlib
import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cryobench.core.errors import CryobenchError, SettingsError, reason_for, unknown
from cryobench.core.hashing import content_key
from cryobench.models.encoders.declaration import Encoder, EncoderConfig

if TYPE_CHECKING:
    from torch import nn

GROUP = "cryobench.encoders"
PREFIX = "python:"
# The frames between the call and the user's code.
_OUR_FRAMES = re.compile(r"^<|/cryobench/models/|/torch/nn/|/importlib/")


class EncoderCodeError(CryobenchError):
    """The code of a user's encoder raised an exception."""


def as_theirs(function: Callable[..., Any], role: str, encoder: str) -> Callable[..., Any]:
    """`function`, with any exception but cryobench's own put down to it, by file and line."""

    def call(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except CryobenchError:
            raise
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            theirs = [frame for frame in frames if not _OUR_FRAMES.search(frame.filename)]
            # The deepest line in their own file, and not one inside a library that it calls.
            lines = [frame for frame in theirs if frame.filename == theirs[0].filename]
            place = f" at {lines[-1].filename}, line {lines[-1].lineno}" if lines else ""
            raise EncoderCodeError(
                f"the `{role}` function of {encoder} raised {reason_for(error)}{place}. "
                "That is the encoder's own code: look there first"
            ) from error

    return call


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


def python_encoder(name: str, root: Path, options: Mapping[str, float]) -> Encoder:
    """A file's path starts at `root`. A module is looked for there, and then where installed."""
    place, _ = _parts(name)
    if place.endswith(".py"):
        file = root / Path(place).expanduser()
        return _declared(name, file.parent, file.stem, options)
    package = place.partition(".")[0]
    if _file_of(root, place) is None and (found := importlib.util.find_spec(package)):
        home = next(iter(found.submodule_search_locations or ()), found.origin or "")
        return _declared(name, Path(home).parent, place, options, within=package)
    return _declared(name, root, place, options)


def file_in_study(name: str, root: Path) -> Path | None:
    """The file that the name leads to from the study's folder. None for an installed module."""
    place, _ = _parts(name)
    return root / Path(place).expanduser() if place.endswith(".py") else _file_of(root, place)


def exported_encoder(name: str, folder: Path) -> Encoder:
    """From the copy of its source in an exported model."""
    return _declared(name, folder, _parts(name)[0], {})


def _parts(name: str) -> tuple[str, str]:
    place, _, function = name.removeprefix(PREFIX).rpartition(":")
    is_module = all(part.isidentifier() for part in place.split("."))
    is_file = place.endswith(".py") and "." not in Path(place).stem and "," not in place
    if not (function.isidentifier() and (is_file or is_module)):
        raise SettingsError(
            f"write {name} as python:FILE.py:FUNCTION or python:MODULE:FUNCTION, with no comma, "
            "and no other dot in the file's name"
        )
    return place, function


def _declared(
    name: str, folder: Path, module: str, options: Mapping[str, float], within: str = ""
) -> Encoder:
    if _file_of(folder, module) is None:
        expected = folder.joinpath(*module.split(".")).with_suffix(".py")
        raise SettingsError(
            f"{name} needs {expected}, which does not exist. A relative path starts at the folder "
            "of the settings, and a pod needs the file in its image or on its volume"
        )
    sources, function = _sources(folder, module, within), _parts(name)[1]
    # Without line endings, which git and editors change.
    texts = [importlib.util.decode_source(source) for source in sources.values()]
    return Encoder(
        # Without the path, so that moving or packaging the file trains nothing again.
        name=f"{PREFIX}{module}:{function}",
        summary="your own function",
        build=as_theirs(partial(_build, folder, sources, module, function), "build", name),
        fixed_size=False,
        options=dict(options),
        version=content_key(texts),
        source_files=sources,
    )


def _file_of(folder: Path, module: str) -> Path | None:
    path = folder.joinpath(*module.split("."))
    files = path / "__init__.py", path.with_name(f"{path.name}.py")
    return next((file for file in files if file.is_file()), None)


def _sources(folder: Path, module: str, within: str) -> dict[str, bytes]:
    """The module's file, and every other under `folder` that it imports, however indirectly. For
    an installed module, only those `within` its own package."""
    found: dict[str, bytes] = {}
    waiting = [module]
    while waiting:
        name = waiting.pop()
        waiting += filter(None, [name.rpartition(".")[0]])
        file = _file_of(folder, name) if within in ("", name.partition(".")[0]) else None
        if file and (relative := file.relative_to(folder).as_posix()) not in found:
            found[relative] = file.read_bytes()
            package = name if file.name == "__init__.py" else name.rpartition(".")[0]
            waiting += _imports(found[relative], file, package)
    return dict(sorted(found.items()))


def _imports(source: bytes, file: Path, package: str) -> Iterator[str]:
    try:
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in node.names)
    except (SyntaxError, ImportError, ValueError) as error:
        raise SettingsError(f"{file} cannot be imported: {error}") from error


def _build(
    folder: Path, sources: Mapping[str, bytes], module: str, function: str, config: EncoderConfig
) -> "nn.Module":
    from torch import Tensor, nn

    for file, source in sources.items():
        if (folder / file).read_bytes() != source:
            raise EncoderCodeError(
                f"{folder / file} has changed since this run began, so its results would be filed "
                "under the old code. Run again"
            )
    with _importing_from(folder, sources):
        names = vars(importlib.import_module(module))
        if not callable(names.get(function)):
            own = [n for n, value in names.items() if getattr(value, "__module__", "") == module]
            raise EncoderCodeError(f"{module}: {unknown('function', function, own or ['none'])}")
        network = names[function](config)
    if not isinstance(network, nn.Module):
        raise EncoderCodeError(
            f"{function} in {module} must return a torch module, not {type(network).__name__}"
        )
    # A hook and not a wrapper, so that its tensors keep the names that their checkpoint has.
    network.register_forward_hook(lambda _, __, maps: [maps] if isinstance(maps, Tensor) else maps)
    return network


@contextmanager
def _importing_from(folder: Path, files: Iterable[str]) -> Iterator[None]:
    """Within the block these files are imported afresh, since the key was made from them as they
    are now. Two studies may each have a net.py, so none stays imported."""
    modules = {f.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for f in files}
    modules |= {module.partition(".")[0] for module in modules}
    hidden = {module: sys.modules.pop(module) for module in modules & sys.modules.keys()}
    before = sys.path[:], sys.dont_write_bytecode
    # Bytecode would hide an edit made within the same second.
    sys.path[:0], sys.dont_write_bytecode = [str(folder)], True
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path[:], sys.dont_write_bytecode = before
        for module in modules:
            sys.modules.pop(module, None)
        sys.modules.update(hidden)
