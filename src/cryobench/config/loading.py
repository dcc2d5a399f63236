"""Read params.yaml, apply `--set`, and explain everything that is wrong with the result."""

import csv
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node
from ruamel.yaml.scanner import Scanner

from cryobench.config.schema import Settings
from cryobench.core.documents import MOST_LEVELS, TOO_DEEP, decoded, is_too_deep, not_utf8
from cryobench.core.errors import SettingsError, bullets, unknown
from cryobench.core.text import shortened

# With every alias written out. Keys count as values.
MOST_VALUES, MOST_CHARACTERS = 20_000, 2_000_000
# A word processor's quotes round a whole value. Those within a name are the name's own.
_CURLY_QUOTED = re.compile(r"(?m)(?<=[\s\[{,])[“”]([^“”\n]*)[”“](?=[\s\]},]|$)")


def load_settings(path: Path, overrides: Sequence[str] = ()) -> Settings:
    try:
        text = decoded(path.read_bytes()).replace("\N{NO-BREAK SPACE}", " ")
    except UnicodeDecodeError as error:
        raise SettingsError(not_utf8(path, error)) from error
    except FileNotFoundError:
        raise SettingsError(
            f"{path} does not exist. Name your settings file, or write one with `cryobench init`"
        ) from None
    except OSError as error:
        raise SettingsError(f"cannot read the settings in {path}: {error.strerror}") from error
    typed = parse_yaml(_CURLY_QUOTED.sub(r'"\1"', text), str(path))
    return _validate(typed, overrides, str(path))


def settings_from_dict(data: Mapping[str, Any], overrides: Sequence[str] = ()) -> Settings:
    """`data` is what params.yaml would hold. It is not changed."""
    _refuse_past_limits(data, origin := "the dict of settings")
    return _validate(_plain(data), overrides, origin)


def settings_to_json(settings: Settings) -> str:
    """The settings as one container argument. What a recipe is still to decide is left out."""
    adapts = settings.recipe_in_force.adapts
    text = settings.model_dump_json(exclude={"cluster"}, exclude_unset=adapts)
    # Argo expands {{...}} and Kubernetes expands $(...) in arguments. In JSON both can only
    # occur inside strings, where an escape hides them.
    return text.replace("$", "\\u0024").replace("{{", "\\u007b\\u007b")


def settings_from_json(text: str, overrides: Sequence[str] = ()) -> Settings:
    if is_too_deep(text.encode(errors="replace")):
        raise _too_deep("--settings-json")
    try:
        data = json.loads(text)
    except ValueError as error:
        raise SettingsError(f"--settings-json is not JSON: {error}") from error
    _refuse_past_limits(data, "--settings-json")
    return _validate(data, overrides, "--settings-json")


def parse_yaml(text: str, origin: str) -> Any:
    # YAML 1.2: `1e-4` is a number, `no` is a word, and a repeated key is an error.
    yaml = YAML(typ="safe", pure=True)
    yaml.Scanner = _ShallowScanner
    try:
        # Before anything is built, because merge keys are expanded then.
        _refuse_past_limits(root := yaml.compose(text), origin)
        return root and yaml.constructor.construct_document(root)
    except RecursionError:
        raise _too_deep(origin) from None
    except MarkedYAMLError as error:
        number = error.problem_mark.line
        line = [*text.splitlines(), ""][min(number, len(text.splitlines()))]
        raise SettingsError(
            f"{origin}, line {number + 1}: {error.problem}.{_yaml_hint(line)}\n"
            f"    {shortened(line.strip(), 200)}"
        ) from error
    except (YAMLError, TypeError, ValueError, KeyError) as error:
        raise SettingsError(f"{origin} is not valid YAML: {error}") from error


def _yaml_hint(line: str) -> str:
    if "#" in line and "{" in line:
        return " Put colours in quotes: an unquoted # starts a comment."
    if "\t" in line:
        return " Use spaces, not tabs."
    if "\\" in line and '"' in line:
        return " Put text that has backslashes in single quotes."
    if "*" in line or "{split}" in line or "{stem}" in line:
        return " Put file patterns in quotes."
    return ""


class _ShallowScanner(Scanner):
    """ruamel's looks a thousand brackets ahead, which takes seconds, before it recurses."""

    def fetch_more_tokens(self) -> Any:
        if self.flow_level > MOST_LEVELS:
            raise RecursionError
        return super().fetch_more_tokens()


def _too_deep(origin: str) -> SettingsError:
    return SettingsError(f"{origin} {TOO_DEEP}. Look for a stray bracket, or a block inside itself")


def _refuse_past_limits(root: Any, origin: str) -> None:
    """Of settings, or YAML's nodes. What is shared counts each time, and the walk stops early."""
    values = characters = 0
    waiting = [(root, 1)]
    while waiting:
        value, level = waiting.pop()
        inner = value.value if isinstance(value, Node) else value
        if isinstance(value, MappingNode | Mapping):
            pairs = inner.items() if isinstance(inner, Mapping) else inner
            inner = [part for pair in pairs for part in pair]
        if isinstance(inner, list | tuple | set | frozenset):
            if level > MOST_LEVELS:
                raise _too_deep(origin)
            values += len(inner)
            waiting += [(part, level + 1) for part in inner]
        elif isinstance(inner, str):
            characters += len(inner)
        if values > MOST_VALUES or characters > MOST_CHARACTERS:
            raise SettingsError(
                f"{origin} is past the limit of {MOST_VALUES:,} values or {MOST_CHARACTERS:,} "
                "characters, with its aliases written out. Use fewer aliases"
            )


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(inner) for inner in value]
    return value.as_posix() if isinstance(value, PurePath) else value


def _override(data: dict[str, Any], assignment: str) -> None:
    dotted, equals, text = assignment.partition("=")
    if dotted.count(".") >= MOST_LEVELS:
        raise _too_deep(f"--set {shortened(dotted, 60)}")
    # Quotes protect a key that has dots: encoders."timm:resnet18.a1_in1k".weights
    *parents, last = keys = next(csv.reader([dotted.strip()], delimiter="."), None) or [""]
    if not equals or not all(keys):
        raise SettingsError(f"--set takes KEY=VALUE, as in train.epochs=10; found '{assignment}'")
    for key in parents:
        child = {} if data.get(key) is None else data[key]
        if not isinstance(child, dict):
            raise SettingsError(f"--set {dotted}: '{key}' holds a value, not a block of keys")
        # A copy, because a YAML anchor may share this block with another dataset.
        data[key] = dict(child)
        data = data[key]
    data[last] = parse_yaml(text, f"--set {dotted}")


def _validate(data: Any, overrides: Sequence[str], origin: str) -> Settings:
    if not isinstance(data, dict):
        raise SettingsError(
            f"{origin} holds no settings: expected keys such as 'grid:'. "
            "`cryobench init` writes an example"
        )
    for assignment in overrides:
        _override(data, assignment)
    if overrides:
        _refuse_past_limits(data, origin)
    try:
        return Settings.model_validate(data)
    except ValidationError as error:
        problems = [_explain(detail) for detail in error.errors()]
        raise SettingsError(bullets(f"{origin} cannot be used", problems)) from None


def _explain(detail: ErrorDetails) -> str:
    location = detail["loc"]
    if detail["type"] in ("extra_forbidden", "invalid_key"):
        valid = _section_at(location[:-1]).model_fields
        return f"{_dotted(location[:-1])}: {unknown('key', location[-1], valid)}"
    if detail["type"] == "missing":
        return f"{_dotted(location)}: this key is required"
    if detail["type"] == "value_error":
        return f"{_dotted(location)}: {detail['ctx']['error']}"
    if detail["type"] == "string_pattern_mismatch":
        # Not the value: someone may have put a secret where its name belongs.
        return f"{_dotted(location)}: should match {detail['ctx']['pattern']}"
    found = "nothing" if detail["input"] is None else shortened(repr(detail["input"]), 120)
    if detail["type"] in ("model_type", "dict_type"):
        return f"{_dotted(location)}: expected a block of 'key: value' lines, found {found}"
    return f"{_dotted(location)}: {detail['msg'].removeprefix('Input ')}, found {found}"


def _dotted(location: Sequence[int | str]) -> str:
    names = [part for part in location if isinstance(part, str) and part != "[key]"]
    return ".".join(names) or "top level"


def _section_at(location: Sequence[int | str]) -> type[BaseModel]:
    section: type[BaseModel] = Settings
    parts = iter(location)
    for part in parts:
        annotation = section.model_fields[str(part)].annotation
        if getattr(annotation, "__origin__", None) in (dict, tuple):
            next(parts)
        section = next(_sections_in(annotation))
    return section


def _sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for inner in get_args(annotation):
        yield from _sections_in(inner)
