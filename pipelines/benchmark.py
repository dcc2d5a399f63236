"""The DAG: loop(datasets){ingest, patch} -> loop(shards){train, evaluate} -> aggregate.

Its shape is narrow on purpose: string items, one level of loops, order by `.after()`, and data
through the store. KFP runs nested loops, and conditions or outputs inside loops, unreliably.
"""

import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from kfp import compiler, dsl

from cryobench.components import aggregate, evaluate, ingest, patch, report_anyway, train
from cryobench.config import settings_to_json
from cryobench.config.cluster import PIPELINE
from cryobench.core.hashing import content_key
from cryobench.core.progress import log
from cryobench.experiment.grid import cells, shards
from cryobench.experiment.study import Study
from cryobench.storage.folder import FolderStore
from cryobench.storage.guard import NOT_NOTED, Guard, Written

from .backends import Features
from .cluster import cluster_warnings, on_cpu, on_gpu, with_wandb
from .pods import for_pods, parallelism_by_class, shards_by_class
from .preflight import check_study

HEADING = b"# PIPELINE DEFINITION\n# Name: cryobench\n"


def benchmark_pipeline(
    study: Study, only_shards: Sequence[str] | None = None, name: str = ""
) -> Any:
    """Cluster settings are fixed here, because KFP mishandles some of them as loop parameters.
    So each GPU class has a loop, and a parameter, of its own.

    The pods know their run by `name`.
    """
    cluster, (pod_settings, pod_root) = study.settings.cluster, for_pods(study)
    for warning in cluster_warnings(pod_settings):
        log.warning("%s", warning)
    name = name or content_key(pod_settings.model_dump(mode="json"))
    cluster = cluster.model_copy(update={"env": cluster.env | {PIPELINE: name}})
    chosen = only_shards or shards(cells(study))
    names = list(dict.fromkeys(shard.partition("/")[0] for shard in chosen))
    loops = shards_by_class(study, names, chosen)
    parallelism = parallelism_by_class(loops, cluster.max_parallel)

    def stages(
        common: dict[str, str], datasets: list[str], shard_lists: Sequence[list[str]]
    ) -> None:
        with dsl.ParallelFor(datasets, parallelism=cluster.max_parallel) as dataset:
            ingested = on_cpu(ingest(**common, dataset=dataset), cluster)
            patched = on_cpu(patch(**common, dataset=dataset), cluster).after(ingested)
        evaluated = []
        for gpu_class, items in zip(loops, shard_lists, strict=True):
            pod = cluster.pod(gpu_class)
            with dsl.ParallelFor(items, parallelism=parallelism[gpu_class]) as shard:
                trained = on_gpu(train(**common, shard=shard), cluster, pod).after(patched)
                evaluated.append(
                    on_gpu(evaluate(**common, shard=shard), cluster, pod).after(trained)
                )
        # It exits 1 for gaps, which no retry would fill.
        reported = on_cpu(aggregate(**common), cluster, is_retried=False)
        with_wandb(reported, cluster).after(*evaluated)

    def pipeline(settings: str, root: str, datasets: list[str], *shard_lists: list[str]) -> None:
        common = {"settings": settings, "root": root}
        with ExitStack() as handlers:
            if Features.of(cluster).exit_handler:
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


def compile_pipeline(
    study: Study, output: Path, only_shards: Sequence[str] | None = None, force: bool = False
) -> None:
    check_study(study, offline=True)
    pipeline = benchmark_pipeline(study, only_shards)

    def unrecorded() -> Written | None:
        is_ours = (FolderStore(output.parent).read_bytes(output.name) or b"").startswith(HEADING)
        return Written(checksums={output.name: NOT_NOTED}) if is_ours else None

    guard = Guard(output.parent, output.name, force, unrecorded=unrecorded)
    with guard.replacing() as (scratch, made):
        write_pipeline(pipeline, scratch).rename(made / output.name)


def write_pipeline(pipeline: Any, folder: Path) -> Path:
    # KFP chooses the format by the file's suffix.
    compiler.Compiler().compile(pipeline, str(compiled := folder / "pipeline.yaml"))
    return compiled
