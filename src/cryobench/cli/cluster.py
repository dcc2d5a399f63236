"""Commands for Kubeflow."""

from pathlib import Path
from typing import Annotated

import typer

from cryobench.cli.options import DEFAULT_PARAMS, Overrides, Params, open_study


def compile_command(
    params: Params = DEFAULT_PARAMS,
    overrides: Overrides = None,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE")] = Path("pipeline.yaml"),
) -> None:
    """Write the study as a Kubeflow pipeline. Needs no data, weights or network."""
    from cryobench.errors import SettingsError
    from cryobench.pipelines import compile_pipeline

    if output.resolve() == params.resolve():
        raise SettingsError(f"-o {output} would overwrite the settings. Name another file")
    compile_pipeline(open_study(params, overrides), output)
    print(f"Wrote {output}")
