"""Commands that start a study or look at one."""

import gc
import json
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from cryobench.cli import stages
from cryobench.cli.options import DEFAULT_PARAMS, Overrides, Params, open_study
from cryobench.core.errors import SettingsError

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def demo(
    out: Annotated[
        Path,
        typer.Option(metavar="DIR", help="The store. The settings go in DIR/demo/params.yaml."),
    ] = Path("cryobench-demo"),
    overrides: Overrides = None,
) -> None:
    """Run all five stages on synthetic scenes, in a few minutes."""
    from cryobench.core.progress import log
    from cryobench.datasets.synthetic import write_demo_data

    params = out / "demo" / "params.yaml"
    # Edits that were made there are kept.
    if not params.exists():
        log.info("generating synthetic scenes in %s", params.parent / "data")
        write_demo_data(params.parent / "data")
        # Last, so that an interrupted generation is done again.
        _copy_template("demo.yaml", params)
    stages.run(params, overrides)


def init(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="The study's folder.")] = Path(),
) -> None:
    """Write a commented params.yaml and a DVC project for a new study."""
    from cryobench.integrations.versioning.project import init_project

    if (params := folder / "params.yaml").exists():
        raise SettingsError(f"{params} exists already, and is left as it is. Name another folder")
    _copy_template("params.yaml", params)
    if not (folder / ".gitignore").exists():
        (folder / ".gitignore").write_text("/runs/\n/wandb/\n")
    init_project(folder)
    print(f"Wrote {params} and a DVC project. Describe your data there, then, in that folder:")
    print("    cryobench plan\n    cryobench run")


def _copy_template(name: str, target: Path) -> None:
    from cryobench.storage.folder import FolderStore

    content = (files("cryobench") / "templates" / name).read_bytes()
    FolderStore(target.parent).write_bytes(target.name, content)


def plan(
    params: Params = DEFAULT_PARAMS, overrides: Overrides = None, as_json: AsJson = False
) -> None:
    """Count the work that is done and left, estimate its cost, and explain what `best` chose."""
    # First, so that bad settings need not wait for the imports.
    study = open_study(params, overrides)

    from cryobench.cli.output import print_plan
    from cryobench.runtime import plan as planning

    # A large grid is millions of small objects, which the collector would walk again and again.
    gc.disable()
    try:
        found = planning.plan(study)
    finally:
        gc.enable()
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        print_plan(found)


def status(
    params: Params = DEFAULT_PARAMS, overrides: Overrides = None, as_json: AsJson = False
) -> None:
    """Show which models are done, running, stalled and failed, from the store alone."""
    from cryobench.cli.output import print_status
    from cryobench.runtime.plan import status as status_of

    found = status_of(open_study(params, overrides))
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        print_status(found)


def clean(
    params: Params = DEFAULT_PARAMS,
    overrides: Overrides = None,
    delete: Annotated[
        bool, typer.Option("--delete", help="Remove the work that this study no longer uses.")
    ] = False,
    keep: Annotated[
        list[Path] | None, typer.Option(metavar="PARAMS", help="Spare what these settings use.")
    ] = None,
    forget: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ID", help="An abandoned study, by the id that `clean` lists. Its work may go."
        ),
    ] = None,
    force: Annotated[
        bool,
        typer.Option(
            "--force",
            help="Also work whose study is not known, such as all that version 0.1 stored.",
        ),
    ] = False,
) -> None:
    """Show what takes space in the store, and which of this study's work it no longer uses."""
    from cryobench.cli.output import print_usage
    from cryobench.runtime import cleaning

    study = open_study(params, overrides)
    found = cleaning.usage(study, [*map(open_study, keep or ())], forget or (), force)
    if delete:
        cleaning.remove_unused(study, found)
    print_usage(study.store.address(), found, delete)


def list_published() -> None:
    """Show the scores that the paper published, with averages and ranks worked out from them."""
    from cryobench.cli.output import print_table
    from cryobench.report.text.published import as_published, published_tables

    for name, published in published_tables().items():
        table = as_published(name, published)
        print_table(table.title, table.columns, table.texts)
    print(f"\n{table.note}")
