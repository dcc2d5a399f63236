"""The command that checks a machine, or a cluster, before any work is started."""

import io
from collections.abc import Iterable
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cryobench.cli.cluster import CaCert, Cookie, Namespace, Token
from cryobench.cli.options import DEFAULT_PARAMS, Overrides, Root, SettingsJson, open_study

if TYPE_CHECKING:
    from cryobench.stages.doctor import Diagnosis

CHECK_FAILED = 1


def doctor(
    params: Annotated[
        Path | None, typer.Argument(metavar="[PARAMS]", help="The study's settings, if any.")
    ] = None,
    overrides: Overrides = None,
    host: Annotated[
        str | None, typer.Option(metavar="URL", help="Also check this Kubeflow, from its pods.")
    ] = None,
    namespace: Namespace = None,
    experiment: str = "cryobench",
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
    from cryobench.stages.doctor import examine, examine_pod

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
        from cryobench import pipelines

        client = pipelines.connect(host, namespace, token, cookie, ca_cert)
        # The client prints links of its own.
        with redirect_stdout(io.StringIO()):
            places = pipelines.check_cluster(study, client, experiment, namespace, timeout)
        for place, found in places.items():
            checks += _shown(place, found)
    if failed := sum(check.verdict == "failed" for check in checks):
        print(f"\n{failed} of {len(checks)} checks failed.")
        raise typer.Exit(CHECK_FAILED)
    print(
        "\nNo check failed."
        + " With a params.yaml, its store and services are checked too." * (not study)
    )


def _shown(place: str, checks: Iterable["Diagnosis"]) -> list["Diagnosis"]:
    print(f"\nOn {place}:", flush=True)
    seen = []
    for check in checks:
        print(f"  {check.verdict:<8} {check.name:<14} {check.found}", flush=True)
        seen.append(check)
    return seen
