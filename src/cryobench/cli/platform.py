"""Commands for Kubeflow and W&B, and the one that checks a machine or a cluster."""

import io
from collections.abc import Iterable
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cryobench.cli.options import (
    DEFAULT_PARAMS,
    Force,
    Overrides,
    Params,
    Root,
    SettingsJson,
    open_study,
)
from cryobench.core.errors import SettingsError
from cryobench.core.text import count

if TYPE_CHECKING:
    from cryobench.runtime.doctor import Check

FAILED = 1

Namespace = Annotated[str | None, typer.Option(help="Your namespace, on a multi-user cluster.")]
Experiment = Annotated[str, typer.Option(help="The Kubeflow experiment that holds the run.")]
Token = Annotated[
    str | None, typer.Option(envvar="KFP_TOKEN", help="A bearer token to sign in with.")
]
Cookie = Annotated[
    str | None, typer.Option(envvar="KFP_COOKIE", help="A sign-in cookie, as NAME=VALUE.")
]
CaCert = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="The certificate of a private certificate authority."),
]


def compile_command(
    params: Params = DEFAULT_PARAMS,
    overrides: Overrides = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The file to write.")
    ] = Path("pipeline.yaml"),
    force: Force = False,
) -> None:
    """Write the study as a Kubeflow pipeline. Data that is here must be as it is pinned."""
    from cryobench.pipelines.benchmark import compile_pipeline

    if output.resolve() == params.resolve():
        raise SettingsError(f"-o {output} would overwrite the settings. Name another file")
    compile_pipeline(open_study(params, overrides), output, force)
    print(f"Wrote {output}")


def submit(
    host: Annotated[str, typer.Option(metavar="URL", help="The Kubeflow Pipelines API.")],
    params: Params = DEFAULT_PARAMS,
    overrides: Overrides = None,
    namespace: Namespace = None,
    experiment: Experiment = "cryobench",
    token: Token = None,
    cookie: Cookie = None,
    ca_cert: CaCert = None,
    wait: Annotated[
        bool,
        typer.Option(
            "--wait",
            help="Follow the run, and show why any pod failed. Exit 1 unless it succeeds, and 2 if "
            "contact is lost for minutes.",
        ),
    ] = False,
    force: Annotated[
        bool,
        typer.Option(
            "--force",
            help="Submit although this study has a live run, which would do the same work.",
        ),
    ] = False,
) -> None:
    """Check the bucket, the pin and the weights, and start a run for the unfinished work."""
    from cryobench.cli.output import print_summary
    from cryobench.pipelines import server, submission

    client = server.connect(host, namespace, token, cookie, ca_cert)
    # The client prints links of its own.
    with redirect_stdout(io.StringIO()):
        run = submission.submit(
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
        raise typer.Exit(FAILED)


def doctor(
    params: Annotated[
        Path | None, typer.Argument(metavar="[PARAMS]", help="The study's settings, if any.")
    ] = None,
    overrides: Overrides = None,
    host: Annotated[
        str | None, typer.Option(metavar="URL", help="Also check this Kubeflow, from its pods.")
    ] = None,
    namespace: Namespace = None,
    experiment: Experiment = "cryobench",
    token: Token = None,
    cookie: Cookie = None,
    ca_cert: CaCert = None,
    timeout: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="How long to wait for the pods.")
    ] = 600,
    settings_json: SettingsJson = None,
    root: Root = None,
    in_pod: Annotated[tuple[str, str] | None, typer.Option(hidden=True)] = None,
) -> None:
    """Check the data, the store, the DVC remote, W&B, disk and GPU, here or on a cluster."""
    from cryobench.runtime.doctor import examine, examine_pod

    is_named = params or overrides or host or settings_json or DEFAULT_PARAMS.exists()
    study = (
        open_study(params or DEFAULT_PARAMS, overrides, settings_json, root) if is_named else None
    )
    if study and in_pod:
        checks = _shown("this pod", examine_pod(study, in_pod[0] == "gpu", in_pod[1]))
    else:
        checks = _shown("this machine", examine(study, submits=bool(host)))
    lacking = [c.name for c in checks if c.name in ("image", "bucket") and c.verdict == "failed"]
    if host and lacking:
        print(f"\nThe cluster was not checked, because its pods need the {lacking[0]}.")
    elif study and host:
        from cryobench.pipelines import checkup, server

        client = server.connect(host, namespace, token, cookie, ca_cert)
        # The client prints links of its own.
        with redirect_stdout(io.StringIO()):
            places = checkup.check_cluster(study, client, experiment, namespace, timeout)
        for place, found in places.items():
            checks += _shown(place, found)
    if failed := sum(check.verdict == "failed" for check in checks):
        print(f"\n{failed} of {len(checks)} checks failed.")
        raise typer.Exit(FAILED)
    more = "" if study else " With a params.yaml, its store and services are checked too."
    print(f"\nNo check failed.{more}")


def _shown(place: str, checks: Iterable["Check"]) -> list["Check"]:
    print(f"\nOn {place}:", flush=True)
    seen = []
    for check in checks:
        print(f"  {check.verdict:<8} {check.name:<14} {check.found}", flush=True)
        seen.append(check)
    return seen


def replay(
    params: Params = DEFAULT_PARAMS,
    overrides: Overrides = None,
    again: Annotated[bool, typer.Option("--again", help="Also send what was sent before.")] = False,
) -> None:
    """Send the store's finished work to W&B, as after an outage or an offline cluster."""
    from cryobench.experiment.grid import cells
    from cryobench.experiment.ledger import Ledger
    from cryobench.integrations.tracking.mirror import Mirror, in_force
    from cryobench.report.stats.analysis import Analysis

    study = open_study(params, overrides)
    if (settings := in_force(study.settings.wandb)) is None:
        raise SettingsError("W&B is off. Set wandb.project, and do not set WANDB_MODE=disabled")
    ledger = Ledger(study)
    with Mirror(study, again) as mirror:
        mirror.catch_up(cells(ledger.study))
        mirror.report(Analysis(ledger))
    print(f"Logged {count(mirror.sent, 'run')} in the project {settings.project}, {settings.mode}.")
    if mirror.unsent:
        raise typer.Exit(FAILED)


def dashboard(params: Params = DEFAULT_PARAMS, overrides: Overrides = None) -> None:
    """Save a W&B workspace with the grid's tables, scores, curves and masks."""
    from cryobench.integrations.tracking.mirror import save_dashboard

    print(f"Dashboard: {save_dashboard(open_study(params, overrides))}")
