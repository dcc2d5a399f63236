"""The command line. Commands import what they need when they run, so that --help is quick."""

import sys
from typing import Annotated

import typer

from cryobench import __version__
from cryobench.cli import catalogue, cluster, stages, study
from cryobench.errors import CryobenchError

BAD_INPUT = 2

app = typer.Typer(
    help="Benchmark segmentation models on cryosphere imagery.\n\n"
    "Exit status: 0 done; 1 some cells failed (the rest are reported); 2 bad input or settings.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (study.demo, study.init, study.plan, stages.run):
    app.command()(command)
for stage in (stages.ingest, stages.patch, stages.train, stages.evaluate, stages.aggregate):
    app.command()(stage)
app.command("compile")(cluster.compile_command)
app.add_typer(catalogue.listing, name="list")
app.add_typer(catalogue.data, name="data")
app.add_typer(catalogue.weights, name="weights")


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
    from cryobench.progress import display

    context.with_resource(display())


def main(arguments: list[str] | None = None) -> None:
    try:
        app(arguments, prog_name="cryobench")
    except (CryobenchError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(BAD_INPUT)
