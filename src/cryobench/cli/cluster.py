"""Commands for Kubeflow."""

import io
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from cryobench.cli.map_options import Force
from cryobench.cli.options import DEFAULT_PARAMS, Overrides, Params, open_study

RUN_FAILED = 1

Namespace = Annotated[str | None, typer.Option(help="Needed on a multi-user cluster.")]
Token = Annotated[str | None, typer.Option(envvar="KFP_TOKEN", help="A bearer token.")]
Cookie = Annotated[str | None, typer.Option(envvar="KFP_COOKIE", help="NAME=VALUE.")]
CaCert = Annotated[str | None, typer.Option(metavar="FILE", help="The host's CA.")]


def compile_command(
    params: Params = DEFAULT_PARAMS,
    overrides: Overrides = None,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE")] = Path("pipeline.yaml"),
    force: Force = False,
) -> None:
    """Write the study as a Kubeflow pipeline. Data that is here must be as it is pinned."""
    from cryobench.core.errors import SettingsError
    from cryobench.pipelines import compile_pipeline

    if output.resolve() == params.resolve():
        raise SettingsError(f"-o {output} would overwrite the settings. Name another file")
    compile_pipeline(open_study(params, overrides), output, force=force)
    print(f"Wrote {output}")


def submit(
    host: Annotated[str, typer.Option(metavar="URL", help="The Kubeflow Pipelines API.")],
    params: Params = DEFAULT_PARAMS,
    overrides: Overrides = None,
    namespace: Namespace = None,
    experiment: str = "cryobench",
    token: Token = None,
    cookie: Cookie = None,
    ca_cert: CaCert = None,
    wait: Annotated[
        bool, typer.Option("--wait", help="Follow it; exit 1 unless it succeeds.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Even if this study has a live run.")
    ] = False,
) -> None:
    """Check the bucket, the pin and the weights, and start a run for the unfinished work."""
    from cryobench import pipelines
    from cryobench.cli.output import print_summary
    from cryobench.core.progress import count

    client = pipelines.connect(host, namespace, token, cookie, ca_cert)
    # The client prints links of its own.
    with redirect_stdout(io.StringIO()):
        run = pipelines.submit(
            params,
            client,
            experiment=experiment,
            namespace=namespace,
            overrides=overrides or (),
            force=force,
        )
    if run is None:
        print("Nothing is left to run. `cryobench aggregate` writes the report.")
        return
    print(f"Submitted {count(len(run.shards), 'shard')}: {run.url}", flush=True)
    if not wait:
        return
    state = run.wait()
    print(f"The run ended as {state}.", flush=True)
    if state != "SUCCEEDED" or run.study.store.size("report/index.html") is None:
        print_summary(run.report())
    else:
        print(f"Report: {run.study.store.address('report/index.html')}")
        print("`cryobench aggregate` prints its answer, and makes a copy that you can open.")
    if state != "SUCCEEDED":
        raise typer.Exit(RUN_FAILED)
