"""Execute a compiled pipeline. Anything in it that is not understood here is an error."""

import re
from graphlib import TopologicalSorter

from ruamel.yaml import YAML

TASK_KEYS = {"cachingOptions", "componentRef", "dependentTasks", "inputs", "taskInfo"}
LOOP_KEYS = {"iteratorPolicy", "parameterIterator"}
PLACEHOLDER = re.compile(r"\{\{\$\.inputs\.parameters\['([\w-]+)'\]\}\}")


def read_pipeline(path):
    """The pipeline, and its Kubernetes settings by executor."""
    spec, *platforms = YAML(typ="safe").load_all(path.read_text())
    if not platforms:
        return spec, {}
    return spec, platforms[0]["platforms"]["kubernetes"]["deploymentSpec"]["executors"]


def execute(spec, launch, **arguments):
    """`launch` runs a container's argument list, and raises if it fails."""
    parameters = spec["root"]["inputDefinitions"]["parameters"]
    assert arguments.keys() <= parameters.keys()
    values = {name: definition["defaultValue"] for name, definition in parameters.items()}
    _run_component(spec, spec["root"], values | arguments, launch)


def _run_component(spec, component, values, launch):
    assert values.keys() == component["inputDefinitions"]["parameters"].keys()
    if "dag" not in component:
        container = spec["deploymentSpec"]["executors"][component["executorLabel"]]["container"]
        assert container.keys() <= {"image", "command", "args", "resources"}
        words = [*container["command"], *container["args"]]
        words = [PLACEHOLDER.sub(lambda found: values[found[1]], word) for word in words]
        # Argo and Kubernetes would expand these.
        assert not any("{{" in word or "$(" in word for word in words)
        launch(words)
        return

    tasks = component["dag"]["tasks"]
    order = TopologicalSorter(
        {name: task.get("dependentTasks", []) for name, task in tasks.items()}
    )
    for task in map(tasks.get, order.static_order()):
        assert task.keys() <= TASK_KEYS | LOOP_KEYS
        inputs = {
            name: values[source["componentInputParameter"]]
            for name, source in task["inputs"]["parameters"].items()
        }
        iterations = [{}]
        if loop := task.get("parameterIterator"):
            iterations = [{loop["itemInput"]: i} for i in inputs[loop["items"]["inputParameter"]]]
        for item in iterations:
            child = spec["components"][task["componentRef"]["name"]]
            _run_component(spec, child, inputs | item, launch)
