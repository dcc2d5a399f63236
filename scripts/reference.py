"""Write docs/reference/ from the commands' help, the settings' fields and the public docstrings."""

import ast
import inspect
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from itertools import pairwise
from pathlib import Path
from textwrap import dedent
from typing import Any, get_args, get_origin

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo

import cryobench
from cryobench.cli import app
from cryobench.config import Settings
from cryobench.config.cluster import GpuClass, GpuPod
from cryobench.geo.search import Found
from cryobench.pipelines.submission import Submission
from cryobench.predict.records import Map

FOLDER = Path(__file__).resolve().parents[1] / "docs" / "reference"
NOTICE = "<!-- `make docs` writes this page from the source. Edit that, and not this. -->"
COMMANDS = """# Commands

This page has every command and option, as `cryobench COMMAND --help` shows them.
[Running a study](../running.md) explains the exit statuses, and what happens when a run stops."""
SETTINGS = """# Settings

This page has every key of `params.yaml`. `train.epochs` means the key `epochs` in the block
`train`, and `<name>` is a name that you choose. The defaults are those of the `paper` recipe, and
[`best`](../best.md) replaces many of them. [Running a study](../running.md) shows a whole file."""
PYTHON = """# Python

This page has every name that `import cryobench` gives, apart from `__version__`, and then the
objects that they return. All other modules are internal.

In the signatures, `File` is a path, `Shapes` is a path or a GeoDataFrame, and `Raster` is a path or
a DataArray. `Imagery` is a path, a list of one scene's paths, or a numpy or xarray array. `Params`
is the path of a settings file, or a dict of what it would hold."""


def prose(text: str) -> str:
    """Plain text as one line of Markdown."""
    parts = re.split(r"(`[^`]*`)", " ".join(text.split()))
    for index in range(0, len(parts), 2):
        part = re.sub(r"\bdocs/([\w-]+\.md)", r"[\1](../\1)", parts[index])
        part = re.sub(r"(?<!\S)--[a-z-]+|\S*<\w+>([\w./]*\w)?", r"`\g<0>`", part)
        parts[index] = part.replace("*", r"\*")
    return "".join(parts)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if lines[2:] else ""


@cache
def source_of(thing: Any) -> Any:
    return ast.parse(dedent(inspect.getsource(thing))).body[0]


def command_parts(command: Any, name: str = "cryobench") -> Iterator[str]:
    for verb, inner in getattr(command, "commands", {}).items():
        if hasattr(inner, "commands"):
            yield from command_parts(inner, f"{name} {verb}")
            continue
        shown = [own for own in inner.params if not own.hidden]
        shown.sort(key=lambda own: (own.param_type_name != "argument", not own.required))
        usage = [spelt(own) for own in shown if own.required or own.param_type_name == "argument"]
        usage += ["[OPTIONS]"] * (len(usage) < len(shown))
        yield f"## {name} {verb}".replace("cryobench ", "")
        yield f"```text\n{' '.join([name, verb, *usage])}\n```"
        yield prose(inner.help)
        rows = ([f"`{spelt(own)}`", option_default(own), prose(own.help or "")] for own in shown)
        yield table(["Argument or option", "Default", "Meaning"], rows)


def spelt(option: Any) -> str:
    if option.param_type_name == "argument":
        return option.metavar
    if option.is_flag:
        return " / ".join([*option.opts, *option.secondary_opts])
    return f"{'/'.join(sorted(option.opts, key=len))} {option.metavar or option.name.upper()}"


def option_default(option: Any) -> str:
    if option.required:
        return "required"
    if option.envvar:
        return f"`${option.envvar}`"
    if option.default is None or option.default is False or option.default == "":
        return ""
    return "on" if option.default is True else f"`{option.default}`"


def meaning(section: type[BaseModel], name: str) -> str:
    """The string under the field. Python itself drops it, so it costs a command no time."""
    owner = next(own for own in section.__mro__ if name in inspect.get_annotations(own))
    for field, after in pairwise(source_of(owner).body):
        is_it = isinstance(field, ast.AnnAssign) and ast.unparse(field.target) == name
        if is_it and isinstance(after, ast.Expr):
            return prose(ast.literal_eval(after.value))
    return ""


def setting_default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if field.default_factory or field.default in (None, ()):
        return ""
    return f"`{json.dumps(field.default)}`".replace('"', "")


def block_in(annotation: Any, key: str) -> tuple[type[BaseModel], str] | None:
    """The section that a field holds, if it does, and what its keys start with."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation, f"{key}."
    key += ".<name>" * (get_origin(annotation) is dict)
    return next(filter(None, (block_in(inner, key) for inner in get_args(annotation))), None)


def setting_rows(section: type[BaseModel], start: str) -> Iterator[list[str]]:
    for name, field in section.model_fields.items():
        key = f"`{start}{name}`"
        if section is GpuClass and name in GpuPod.model_fields:
            yield [key, f"`cluster.{name}`", "The same, for this class."]
            continue
        yield [key, setting_default(field), meaning(section, name)]
        if block := block_in(field.annotation, start + name):
            yield from setting_rows(*block)


def setting_parts() -> Iterator[str]:
    header, fields = ["Key", "Default", "Meaning"], Settings.model_fields
    blocks = {name: block_in(field.annotation, name) for name, field in fields.items()}
    lone = [name for name in fields if not blocks[name]]
    yield "## At the top level"
    yield table(
        header, ([f"`{n}`", setting_default(fields[n]), meaning(Settings, n)] for n in lone)
    )
    # First what every study has, and last what only a bucket or a pod needs.
    for name in sorted(blocks, key=lambda name: (name != "grid", name in ("s3", "pin"))):
        if block := blocks[name]:
            yield from (f"## {name}", meaning(Settings, name), table(header, setting_rows(*block)))


def signature(name: str, function: Any) -> str:
    """With its types as the source spells them, and its defaults by their values."""
    node, own = source_of(function), inspect.signature(function).parameters

    def typed(annotation: ast.expr) -> str:
        return ast.unparse(annotation).replace("'", "")

    def line(argument: ast.arg) -> str:
        default = own[argument.arg].default
        given = "" if default is inspect.Parameter.empty else f" = {default!r}"
        return f"{argument.arg}: {typed(argument.annotation)}{given}" if argument.annotation else ""

    named = [*map(line, node.args.kwonlyargs)]
    lines = [*filter(None, map(line, node.args.args)), *["*"] * bool(named), *named]
    inside = ", ".join(lines)
    if len(inside) > 50:
        inside = "".join(f"\n    {one}," for one in lines) + "\n"
    return f"```python\n{name}({inside}) -> {typed(node.returns)}\n```"


def docstring_parts(thing: Any) -> Iterator[str]:
    opening, *sections = re.split(r"(?m)^([A-Z]\w+):\n", inspect.getdoc(thing) or "")
    yield from map(prose, opening.split("\n\n"))
    for title, text in zip(sections[::2], map(dedent, sections[1::2]), strict=True):
        if title == "Example":
            yield f"```{'pycon' if '>>>' in text else 'python'}\n{text.strip()}\n```"
        elif title in ("Args", "Attributes"):
            entries = re.findall(r"(?m)^(\w+): (.*(?:\n .*)*)", text)
            header = ["Argument" if title == "Args" else "Attribute", "Meaning"]
            yield table(header, ([f"`{name}`", prose(words)] for name, words in entries))
        else:
            yield f"**{title}:** {prose(text)}"


def python_parts() -> Iterator[str]:
    named = [getattr(cryobench, name) for name in cryobench.__all__ if name != "__version__"]
    for thing in [*sorted(named, key=inspect.isclass), Found, Map, Submission]:
        yield f"## {thing.__name__}"
        if inspect.isfunction(thing):
            yield signature(f"cryobench.{thing.__name__}", thing)
        yield from docstring_parts(thing)
        for name, member in inspect.getmembers(thing) if inspect.isclass(thing) else ():
            is_method = inspect.isfunction(member)
            is_ours = is_method or isinstance(member, property | cached_property)
            is_listed = f"\n    {name}: " in (inspect.getdoc(thing) or "")
            is_internal = name.startswith("_") or member is Map.caption
            if is_ours and not (is_listed or is_internal) and inspect.getdoc(member):
                yield f"### {thing.__name__}.{name}"
                yield signature(name, member) if is_method else ""
                yield from docstring_parts(member)


def pages() -> dict[str, str]:
    parts = {
        "commands.md": [COMMANDS, *command_parts(typer.main.get_command(app))],
        "settings.md": [SETTINGS, *setting_parts()],
        "python.md": [PYTHON, *python_parts()],
    }
    return {name: "\n\n".join(filter(None, [*own, NOTICE])) + "\n" for name, own in parts.items()}


if __name__ == "__main__":
    for name, text in pages().items():
        (FOLDER / name).write_text(text, "utf-8")
