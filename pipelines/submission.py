"""Submit a study through a `kfp.Client`, and follow its run."""

import re
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

import kfp
from kfp_server_api import ApiException
from urllib3.exceptions import HTTPError

from cryobench.core.errors import CryobenchError, SettingsError
from cryobench.core.progress import count, log
from cryobench.experiment.study import Study

from .benchmark import compile_pipeline
from .preflight import ready_shards

END_STATES = ("SUCCEEDED", "FAILED", "CANCELED", "SKIPPED")
POLL_SECONDS = 15.0
# A run lasts for days, and a port-forward may drop for a few minutes.
MOST_FAILED_POLLS = 20
# A sign-in page in place of JSON is parsed as an empty answer.
SIGNED_OUT = "the host answered, but not as Kubeflow does. Has your sign-in expired?"


class ClusterError(CryobenchError):
    """Kubeflow cannot be reached, or refuses a request."""


@contextmanager
def explained(action: str) -> Iterator[None]:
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
    with warnings.catch_warnings(), explained(f"reach {host}"):
        warnings.simplefilter("ignore", FutureWarning)
        return kfp.Client(
            host,
            namespace=namespace or "kubeflow",
            existing_token=token,
            cookies=cookie,
            ssl_ca_cert=ca_cert,
        )


@dataclass(frozen=True)
class Submission:
    """A run on the cluster, and the shards that it was given."""

    client: kfp.Client
    run_id: str
    url: str
    shards: tuple[str, ...]

    def wait(self) -> str:
        """Return SUCCEEDED, FAILED, CANCELED or SKIPPED. KFP's own wait misses a cancellation."""
        state, failures, pause = None, 0, POLL_SECONDS / 16
        while True:
            try:
                with explained(f"follow {self.url}, which goes on"):
                    # `Client.get_run` has no time limit.
                    run = self.client._run_api.run_service_get_run(self.run_id, _request_timeout=60)
                if not run.run_id:
                    raise ClusterError(f"cannot follow {self.url}, which goes on: {SIGNED_OUT}")
                now = run.state
                failures = 0
            except ClusterError:
                now, failures = state, failures + 1
                if failures == MOST_FAILED_POLLS:
                    raise
            if now != state:
                log.info("run %s: %s", self.run_id, state := now)
            if state in END_STATES:
                return str(state)
            time.sleep(pause := min(2 * pause, POLL_SECONDS))


def submit(
    params: str | Path,
    client: kfp.Client,
    *,
    experiment: str = "cryobench",
    namespace: str | None = None,
    overrides: Sequence[str] = (),
) -> Submission | None:
    """Check the bucket, the pin and the weights, and start a run for the unfinished work.

    Returns None if there is none. `overrides` are as for `--set`.
    """
    study = Study.from_file(Path(params), overrides)
    if not (shards := ready_shards(study)):
        return None
    with tempfile.TemporaryDirectory() as scratch, explained("submit the run"):
        package = Path(scratch) / "pipeline.yaml"
        compile_pipeline(study, package, shards)
        if not (
            experiment_id := client.create_experiment(experiment, namespace=namespace).experiment_id
        ):
            raise ClusterError(SIGNED_OUT)
        run = client.run_pipeline(
            experiment_id,
            f"cryobench, {count(len(shards), 'shard')}, {time.strftime('%Y-%m-%d %H:%M')}",
            str(package),
            service_account=study.settings.cluster.service_account,
        )
    return Submission(
        client, run.run_id, f"{client._get_url_prefix()}/#/runs/details/{run.run_id}", tuple(shards)
    )
