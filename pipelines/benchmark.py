"""The DAG: loop(datasets){ingest, patch} -> loop(shards){train, evaluate} -> aggregate.

Its shape is narrow on purpose: string items, one level of loops, order by `.after()`, and data
through the store. KFP runs nested loops, and conditions or outputs inside loops, unreliably.
"""

import inspect
import math
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from kfp import compiler, dsl

from cryobench.components import aggregate, evaluate, ingest, patch, report_anyway, train
from cryobench.config import settings_to_json
from cryobench.config.cluster import PIPELINE
from cryobench.core.errors import SettingsError
from cryobench.core.hashing import content_key
from cryobench.core.progress import log
from cryobench.experiment.grid import cells, shards
from cryobench.experiment.study import Study
from cryobench.models.encoders.catalogue import BUILT_IN
from cryobench.storage.folder import FolderStore
from cryobench.storage.guard import OverwriteGuard
from cryobench.storage.migrations import Fields, unnoted

from .pods import check_study, cluster_diagnostics, for_pods, on_cpu, on_gpu, with_wandb

# On 2.14, a loop inside an exit handler fails (kubeflow/pipelines#12390). It runs on 2.16 (#13321).
EXIT_HANDLERS = (2, 16)

# A run is one Argo object of at most 1 MiB, which holds about this many pods.
MOST_PODS = 500
# A loop's iteration is a driver, and each of its two tasks a driver and an executor.
PODS_AN_ITERATION = 5
# The root's driver, two each for aggregate and the exit handler, and a driver for each group.
OTHER_PODS = 12

# The loop of the models that are no networks.
NO_GPU = "cpu_pods"

HEADING = b"# PIPELINE DEFINITION\n# Name: cryobench\n"


def compile_pipeline(study: Study, output: Path, force: bool = False) -> None:
    """Write the pipeline of the whole grid, for uploading by hand."""
    check_study(study, offline=True)
    pipeline = benchmark_pipeline(study, shards(cells(study)))

    def unrecorded() -> Fields | None:
        is_ours = (FolderStore(output.parent).read_bytes(output.name) or b"").startswith(HEADING)
        return unnoted([output.name]) if is_ours else None

    guard = OverwriteGuard(output.parent, output.name, force, unrecorded=unrecorded)
    with guard.replacing() as (scratch, made):
        write_pipeline(pipeline, scratch).rename(made / output.name)


def write_pipeline(pipeline: Any, folder: Path) -> Path:
    # KFP chooses the format by the file's suffix.
    compiler.Compiler().compile(pipeline, str(compiled := folder / "pipeline.yaml"))
    return compiled


def benchmark_pipeline(study: Study, chosen: Sequence[str], name: str = "") -> Any:
    """The pipeline of the `chosen` shards. Its pods know their run by `name`.

    Cluster settings are fixed here, because KFP mishandles some of them as loop parameters. So
    each GPU class has a loop, and a parameter, of its own.
    """
    cluster, (pod_settings, pod_root) = study.settings.cluster, for_pods(study)
    for diagnostic in cluster_diagnostics(pod_settings):
        log.warning("%s", diagnostic)
    name = name or content_key(pod_settings.model_dump(mode="json"))
    cluster = cluster.model_copy(update={"env": cluster.env | {PIPELINE: name}})
    names = list(dict.fromkeys(shard.partition("/")[0] for shard in chosen))
    loops = shards_by_class(study, names, chosen)
    parallelism = _parallelism_by_class(loops, cluster.max_parallel)

    def placed(task: dsl.PipelineTask, gpu_class: str) -> dsl.PipelineTask:
        if gpu_class not in ("", *cluster.gpu_classes):
            return with_wandb(on_cpu(task, cluster), cluster)
        return on_gpu(task, cluster, cluster.pod(gpu_class))

    def stages(
        common: dict[str, str], datasets: list[str], shard_lists: Sequence[list[str]]
    ) -> None:
        with dsl.ParallelFor(datasets, parallelism=cluster.max_parallel) as dataset:
            ingested = on_cpu(ingest(**common, dataset=dataset), cluster)
            patched = on_cpu(patch(**common, dataset=dataset), cluster).after(ingested)
        evaluated = []
        for gpu_class, items in zip(loops, shard_lists, strict=True):
            with dsl.ParallelFor(items, parallelism=parallelism[gpu_class]) as shard:
                trained = placed(train(**common, shard=shard), gpu_class).after(patched)
                evaluated.append(placed(evaluate(**common, shard=shard), gpu_class).after(trained))
        # It exits 1 for gaps, which no retry would fill.
        reported = on_cpu(aggregate(**common), cluster, is_retried=False)
        with_wandb(reported, cluster).after(*evaluated)

    def pipeline(settings: str, root: str, datasets: list[str], *shard_lists: list[str]) -> None:
        common = {"settings": settings, "root": root}
        with ExitStack() as handlers:
            if cluster.is_at_least(EXIT_HANDLERS):
                last = with_wandb(on_cpu(report_anyway(**common), cluster), cluster)
                handlers.enter_context(dsl.ExitHandler(last))
            stages(common, datasets, shard_lists)

    defaults = {"settings": settings_to_json(pod_settings), "root": pod_root, "datasets": names}
    defaults |= {f"shards_{own}".rstrip("_"): items for own, items in loops.items()}
    pipeline.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [
            inspect.Parameter(
                key,
                inspect.Parameter.POSITIONAL_OR_KEYWORD,
                default=value,
                annotation=str if isinstance(value, str) else list[str],
            )
            for key, value in defaults.items()
        ]
    )
    return dsl.pipeline(
        pipeline, name="cryobench", description="Ingest, patch, train, evaluate and aggregate."
    )


def shards_by_class(
    study: Study, datasets: Sequence[str], shards: Sequence[str]
) -> dict[str, list[str]]:
    """Each GPU class's loop items. Neighbours share a pod when there would be too many pods."""
    labels = dict(zip(study.settings.grid.encoders, study.encoders, strict=True))
    class_of = {label: NO_GPU for (_, label), s in study.setups.items() if s.encoder.fitting}
    class_of |= {name: NO_GPU for name, encoder in BUILT_IN.items() if encoder.fitting}
    class_of |= {
        labels[encoder]: name
        for name, gpu_class in study.settings.cluster.gpu_classes.items()
        for encoder in gpu_class.encoders
        if encoder in labels
    }
    loops: dict[str, list[str]] = {}
    for shard in shards:
        loops.setdefault(class_of.get(shard.partition("/")[2], ""), []).append(shard)
    room = (MOST_PODS - OTHER_PODS) // PODS_AN_ITERATION - len(datasets)
    if room < len(loops):
        raise SettingsError(
            f"{len(datasets)} datasets are too many for one run. Submit fewer at a time"
        )
    size = next(
        n
        for n in range(1, len(shards) + 1)
        if sum(math.ceil(len(s) / n) for s in loops.values()) <= room
    )
    return {
        name: [",".join(found[start : start + size]) for start in range(0, len(found), size)]
        for name, found in loops.items()
    }


def _parallelism_by_class(loops: dict[str, list[str]], most: int) -> dict[str, int]:
    """KFP caps each loop alone, so the cap is shared out by their lengths."""
    shares = dict.fromkeys(loops, 1)
    for _ in range(most - len(loops)):
        shares[max(loops, key=lambda name: len(loops[name]) / shares[name])] += 1
    return shares
