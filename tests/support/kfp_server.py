"""A loopback Kubeflow Pipelines, which holds requests to KFP's own models.

Its answers have the fields that these parts of kubeflow/pipelines give, and no others:
frontend/server/app.ts and handlers/healthz.ts for the interface's server at /pipeline, and
backend/src/apiserver/server/api_converter.go for runs.
"""

import base64
import gzip
import json
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.parse import urlparse

from google.protobuf.json_format import ParseDict, ParseError
from kfp.pipeline_spec.pipeline_spec_pb2 import PlatformSpec
from kfp_server_api import V2beta1Experiment, V2beta1Run

from tests.support.kfp_executor import executors_of
from tests.support.kfp_protos import NEWEST, parse_strictly
from tests.support.servers import QuietFiles, serving

WORKFLOW = "cryobench-x7k2p"


@dataclass
class Backend:
    """`states` gives, for a run's request, the states that polling it then finds. A number among
    them is an HTTP status with an empty answer. The last state stays. `nodes` are Argo's, for any
    run. `version` decides what it accepts, and `tag` what it says that it is. `host` is the
    interface's address, and `api` that of the API server itself."""

    version: str = NEWEST
    tag: str | None = None
    is_ready: bool = True
    has_v1: bool = True
    compresses: bool = False
    terminated: list = field(default_factory=list)
    states: object = lambda request: iter(["SUCCEEDED"])
    nodes: list = field(default_factory=list)
    credentials: dict = field(default_factory=dict)
    experiments: list = field(default_factory=list)
    runs: list = field(default_factory=list)
    api: str = ""

    @property
    def host(self):
        return f"{self.api}/pipeline"

    def add_pod(self, task, phase, message):
        """With the task's own node. Returns the pod's name, which is not its node's id."""
        number, name = 1000 + len(self.nodes), f"{WORKFLOW}.root.{task}"
        pod = {"id": f"{WORKFLOW}-{number + 1}", "name": f"{name}.executor(0)", "type": "Pod"}
        pod |= {"displayName": "executor(0)", "phase": phase, "message": message}
        above = {"id": f"{WORKFLOW}-{number}", "name": name, "type": "DAG", "children": [pod["id"]]}
        above |= {"displayName": task.rpartition(".")[2], "message": "a child failed"}
        self.nodes += [above | {"phase": "Running" if phase == "Pending" else phase}, pod]
        return f"{WORKFLOW}-retry-system-container-impl-{number + 1}"

    def health(self, is_interface):
        tag = self.tag or self.version
        if not is_interface:
            return {"commit_sha": "0a1b2c3", "tag_name": tag, "multi_user": False}
        own = {"buildDate": "", "frontendCommitHash": "0a1b2c3", "frontendTagName": "2.99.0"}
        relayed = {"apiServerCommitHash": "0a1b2c3", "apiServerTagName": tag}
        relayed |= {"apiServerMultiUser": False, "multi_user": False}
        return own | {"apiServerReady": self.is_ready} | (relayed if self.is_ready else {})

    def tasks(self):
        """One for each node, with neither its message nor its pod."""
        return [
            {
                "display_name": node["displayName"],
                "state": node["phase"].upper().replace("ERROR", "FAILED"),
                "child_tasks": [{"pod_name": child} for child in node.get("children", ())],
            }
            for node in self.nodes
        ]

    def workflow(self):
        nodes = {node["id"]: node for node in self.nodes}
        packed = base64.b64encode(gzip.compress(json.dumps(nodes).encode())).decode()
        status = {"compressedNodes": packed} if self.compresses else {"nodes": nodes}
        return json.dumps({"kind": "Workflow", "metadata": {"name": WORKFLOW}, "status": status})


def validate(run, version):
    assert run.keys() <= set(V2beta1Run.attribute_map.values())
    spec = run["pipeline_spec"]
    assert spec.keys() == {"pipeline_spec", "platform_spec"}
    ParseDict(spec["platform_spec"], PlatformSpec())
    parse_strictly(version, spec["pipeline_spec"], executors_of(spec["platform_spec"]))
    declared = spec["pipeline_spec"]["root"]["inputDefinitions"]["parameters"]
    given = run["runtime_config"].get("parameters", {})
    assert given.keys() <= declared.keys()
    assert all(name in given or "defaultValue" in found for name, found in declared.items())


@contextmanager
def kfp_backend():
    backend, polls, latest = Backend(), [], {}

    class Handler(QuietFiles):
        def answer(self, status, body):
            content = json.dumps(body).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        def route(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
            if any(self.headers[name] != value for name, value in backend.credentials.items()):
                return self.answer(401, {"error": "unauthenticated"})
            path = urlparse(self.path).path
            is_interface, path = path.startswith("/pipeline/"), path.removeprefix("/pipeline")
            match self.command, *path.removeprefix("/apis/v2beta1/").split("/"):
                case "GET", "healthz":
                    return self.answer(200, backend.health(is_interface))
                case "GET", "", "apis", "v1beta1", "runs", run if backend.has_v1:
                    runtime = {"workflow_manifest": backend.workflow()}
                    return self.answer(200, {"run": {"id": run}, "pipeline_runtime": runtime})
                case "GET", "experiments":
                    found = backend.experiments
                    return self.answer(200, {"experiments": found} if found else {})
                case "POST", "experiments":
                    assert body.keys() <= set(V2beta1Experiment.attribute_map.values())
                    backend.experiments.append(body | {"experiment_id": "experiment-0"})
                    return self.answer(200, backend.experiments[0])
                case "POST", "runs":
                    try:
                        validate(body, backend.version)
                    except ParseError as error:
                        return self.answer(400, {"error": str(error)})
                    assert body["experiment_id"] == "experiment-0"
                    backend.runs.append(body)
                    polls.append(backend.states(body))
                    return self.answer(200, {"run_id": f"run-{len(polls) - 1}", "state": "PENDING"})
                case "GET", "runs", run:
                    if (number := int(run.removeprefix("run-"))) >= len(polls):
                        return self.answer(404, {})
                    state = latest[run] = next(polls[number], latest.get(run))
                    if isinstance(state, int):
                        return self.answer(state, {})
                    details = {"task_details": backend.tasks()}
                    return self.answer(200, {"run_id": run, "state": state, "run_details": details})
                case "POST", "runs", run if run.endswith(":terminate"):
                    backend.terminated.append(run.removesuffix(":terminate"))
                    return self.answer(200, {})
            return self.answer(404, {})

        do_GET = do_POST = route

    with serving(Handler) as backend.api:
        yield backend
