"""The command line. Commands import what they need when they run, so that --help is quick."""

import atexit
import gc
import sys
from collections.abc import Callable
from typing import Annotated, Any, cast

import typer

from cryobench.cli import analysis, catalogue, maps, platform, stages, study
from cryobench.core import __version__
from cryobench.core.errors import CryobenchError
from cryobench.core.text import bounded

BAD_INPUT = 2

app = typer.Typer(
    help="Benchmark segmentation models on cryosphere imagery.\n\n"
    "Exit status: 0 done; 1 some models failed (the rest are reported); 2 bad input or settings.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    *(study.demo, study.init, platform.doctor, study.plan, stages.run, study.status),
    *(stages.ingest, stages.patch, stages.train, stages.evaluate, stages.aggregate),
    *(stages.score, maps.export, maps.search, maps.predict, maps.suggest),
    *(analysis.sample, analysis.assess, analysis.series, study.clean),
    *(platform.compile_command, platform.submit, catalogue.check_encoder),
):
    verb = command.__name__.removesuffix("_command").replace("_", "-")
    # Given in full, because the default summary is cut at one line.
    app.command(verb, short_help=command.__doc__)(command)


def _group(name: str, summary: str, **commands: Callable[..., None]) -> None:
    group = typer.Typer(help=summary, no_args_is_help=True)
    for verb, function in commands.items():
        group.command(verb, short_help=function.__doc__)(function)
    app.add_typer(group, name=name)


_group(
    "list",
    "Show the encoders or datasets that are available, or the paper's scores.",
    encoders=catalogue.list_encoders,
    datasets=catalogue.list_datasets,
    published=study.list_published,
)
_group(
    "wandb",
    "Mirror the store in Weights & Biases.",
    replay=platform.replay,
    dashboard=platform.dashboard,
)
_group("data", "Get, pin and push a dataset.", add=catalogue.add)
_group("weights", "Get an encoder's pretrained weights.", fetch=catalogue.fetch)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"cryobench {__version__}")
        raise typer.Exit


@app.callback()
def _start(
    context: typer.Context,
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    from cryobench.core.progress import display

    context.with_resource(display())


def _import_gdal_alone() -> None:
    """Its bindings would also import these, which takes a third of a short command's time. Only
    for commands that run no code of the user's, which might need the bindings' use of them."""
    unused = {"boto3", "geopandas", "pandas", "pyarrow"} - sys.modules.keys()
    sys.modules.update(dict.fromkeys(unused, cast(Any, None)))
    try:
        import pyogrio  # noqa: F401
        import rasterio  # noqa: F401
    finally:
        for name in unused:
            del sys.modules[name]


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:
        # The libraries are a million objects that never die. Walking them, as they are imported
        # and again at the end, would take a quarter of a short command's time.
        gc.set_threshold(50_000, 20, 20)
        atexit.register(gc.freeze)
        if sys.argv[1:2] in (["sample"], ["assess"], ["series"]) and "--help" not in sys.argv:
            _import_gdal_alone()
    try:
        app(arguments, prog_name="cryobench")
    except (CryobenchError, OSError) as error:
        print(f"error: {bounded(str(error))}", file=sys.stderr)
        sys.exit(BAD_INPUT)
