"""Talk to a Kubeflow Pipelines server through a `kfp.Client`."""

import base64
import gzip
import json
import re
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple

import kfp
from kfp_server_api import ApiException
from urllib3.exceptions import HTTPError

from cryobench.config.cluster import OLDEST_BACKEND, backend_version
from cryobench.core.errors import CryobenchError, SettingsError
from cryobench.core.progress import log
from cryobench.experiment.study import Study

from .benchmark import write_pipeline

END_STATES = ("SUCCEEDED", "FAILED", "CANCELED", "SKIPPED")
# The client's own methods have no time limit.
REQUEST_SECONDS = 60
# A sign-in page in place of JSON is parsed as an empty answer.
SIGNED_OUT = "the host answered, but not as Kubeflow does. Has your sign-in expired?"


class ClusterError(CryobenchError):
    """Kubeflow cannot be reached, or refuses a request."""


class Trouble(NamedTuple):
    """Why a pod failed or is still waiting, in Argo's words.

    `tasks` lead from the pipeline down to the pod's, and `number` ends the pod's name.
    """

    tasks: list[str]
    number: str
    message: str


def connect(
    host: str, namespace: str | None, token: str | None, cookie: str | None, ca_cert: str | None
) -> kfp.Client:
    # With no host, the client would turn to whichever cluster kubeconfig names.
    if not re.match(r"https?://[^/@]+(/|$)", host):
        raise SettingsError("--host must be an http:// or https:// address, with no password in it")
    token, cookie = (secret and secret.strip() for secret in (token, cookie))
    # The HTTP library would refuse it too, but by quoting it.
    if not f"{token}{cookie}".isprintable():
        raise SettingsError("the token or cookie must be one line of text")
    with warnings.catch_warnings(), _explained(f"reach {host}"):
        warnings.simplefilter("ignore", FutureWarning)
        return kfp.Client(
            host,
            namespace=namespace or "kubeflow",
            existing_token=token,
            cookies=cookie,
            ssl_ca_cert=ca_cert,
        )


@dataclass(frozen=True)
class Server:
    """What cryobench asks of the server. Each request that fails raises `ClusterError`."""

    client: kfp.Client

    def adapted(self, study: Study) -> Study:
        """With the server's version as `cluster.backend`. One that is too old is refused."""
        health = self._get("/apis/v2beta1/healthz", "ask the server for its version")
        # At /pipeline it is the interface's server that answers, with what the API server told it.
        tag = str(health.get("tag_name") or health.get("apiServerTagName") or "")
        cluster, version = study.settings.cluster, backend_version(tag)
        if health.get("apiServerReady") is False and not (tag or cluster.backend):
            raise ClusterError(
                "Kubeflow's interface cannot reach its API server, so the version is not known. "
                "Try again, or give the version as cluster.backend"
            )
        if version and version < OLDEST_BACKEND and not cluster.backend:
            raise ClusterError(
                f"the server is Kubeflow Pipelines {tag}, and cryobench needs 2.5 or later: before "
                "it, pods are not retried and loops do not keep to max_parallel. Upgrade it. If "
                "that number is a vendor's own, give the version that it is built on as "
                "cluster.backend"
            )
        if version and version >= OLDEST_BACKEND:
            log.info("the server is Kubeflow Pipelines %s", backend := tag)
            # A vendor's own number may be higher than that of the version which it is built on.
            if cluster.backend and (backend_version(cluster.backend) or version) < version:
                backend = cluster.backend
                log.info("the run is made for %s, as cluster.backend says", backend)
        else:
            backend = cluster.backend or "2.5"
            log.warning(
                "the server does not give a usual version, so the run is made for %s. "
                "cluster.backend sets that",
                backend,
            )
        changed = {"cluster": cluster.model_copy(update={"backend": backend})}
        return replace(study, settings=study.settings.model_copy(update=changed))

    def start(
        self, study: Study, pipeline: Any, title: str, experiment: str, namespace: str | None
    ) -> str:
        """Start a run, and return its id."""
        with tempfile.TemporaryDirectory() as scratch, _explained("submit the run"):
            package = write_pipeline(pipeline, Path(scratch))
            found = self.client.create_experiment(experiment, namespace=namespace)
            if not found.experiment_id:
                raise ClusterError(SIGNED_OUT)
            account = study.settings.cluster.service_account
            return self.client.run_pipeline(
                found.experiment_id, title, str(package), service_account=account
            ).run_id

    def url(self, run_id: str) -> str:
        return f"{self.client._get_url_prefix()}/#/runs/details/{run_id}"

    def run(self, run_id: str, action: str) -> Any:
        """None if the server knows no such run."""
        with _explained(action):
            try:
                run = self.client._run_api.run_service_get_run(
                    run_id, _request_timeout=REQUEST_SECONDS
                )
            except ApiException as error:
                if error.status == HTTPStatus.NOT_FOUND:
                    return None
                raise
        if not run.run_id:
            raise ClusterError(f"cannot {action}: {SIGNED_OUT}")
        return run

    def stop(self, run_id: str) -> None:
        with _explained("stop the run"):
            self.client._run_api.run_service_terminate_run(run_id, _request_timeout=REQUEST_SECONDS)

    def troubles(self, run_id: str) -> list[Trouble]:
        """Of a run's pods, the latest last. Empty if the server does not say.

        The v2 API gives a task neither its error nor its pod. The v1 API, which every 2.x server up
        to 2.17 has too, gives Argo's whole workflow.
        """
        try:
            run = self._get(f"/apis/v1beta1/runs/{run_id}", "ask why pods failed")
        except ClusterError:
            return []
        workflow = json.loads(run.get("pipeline_runtime", {}).get("workflow_manifest") or "{}")
        status = workflow.get("status", {})
        nodes = status.get("nodes") or {}
        # Argo does this to a large run.
        if packed := status.get("compressedNodes"):
            nodes = json.loads(gzip.decompress(base64.b64decode(packed)))
        return [
            Trouble(
                re.sub(r"\([^)]*\)|-driver\b", "", node["name"]).split("."),
                node["id"].rpartition("-")[2],
                " ".join(node["message"].split()).rstrip("."),
            )
            for node in sorted(nodes.values(), key=lambda node: node.get("startedAt") or "")
            if node.get("type") == "Pod"
            and node.get("phase") in ("Pending", "Failed", "Error")
            and node.get("message")
        ]

    def _get(self, path: str, action: str) -> dict[str, Any]:
        """For answers that the client has no model of, or one that leaves fields out."""
        with _explained(action):
            answer = self.client._run_api.api_client.call_api(
                path,
                "GET",
                header_params={"Accept": "application/json"},
                auth_settings=["Bearer"],
                _preload_content=False,
                _request_timeout=REQUEST_SECONDS,
            )
            with suppress(ValueError):
                if isinstance(found := json.loads(answer.data), dict):
                    return found
        raise ClusterError(f"cannot {action}: {SIGNED_OUT}")


@contextmanager
def _explained(action: str) -> Iterator[None]:
    """Leaves the response's headers out, since they may hold cookies."""
    try:
        yield
    except ApiException as error:
        denied = error.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
        detail = (
            "Check the token or cookie, and the namespace"
            if denied
            else str(error.body or "")[:500]
        )
        raise ClusterError(
            f"cannot {action}: HTTP {error.status} {error.reason}. {detail}"
        ) from None
    except (HTTPError, TimeoutError) as error:
        raise ClusterError(
            f"cannot {action}: no answer ({type(error).__name__}). "
            "Check the host, and the token or cookie"
        ) from None
