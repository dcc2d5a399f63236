"""The DAG: loop(datasets){ingest, patch} -> loop(shards){train, evaluate} -> aggregate.

Its shape is narrow on purpose: string items, one level of loops, order by `.after()`, and data
through the store. KFP runs nested loops, and conditions or outputs inside loops, unreliably.
"""

import inspect
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kfp import compiler, dsl

from cryobench.components import aggregate, evaluate, ingest, patch, train
from cryobench.config import settings_to_json
from cryobench.core.progress import log
from cryobench.experiment.grid import cells, shards
from cryobench.experiment.study import Study
from cryobench.storage.folder import FolderStore

from .cluster import cluster_warnings, on_cpu, on_gpu, with_wandb
from .pods import for_pods, parallelism_by_class, shards_by_class


def benchmark_pipeline(study: Study, only_shards: Sequence[str] | None = None) -> Any:
    """Cluster settings are fixed here, because KFP mishandles some of them as loop parameters.
    So each GPU class has a loop, and a parameter, of its own."""
    cluster, (pod_settings, pod_root) = study.settings.cluster, for_pods(study)
    for warning in cluster_warnings(pod_settings):
        log.warning("%s", warning)
    chosen = only_shards or shards(cells(study))
    names = list(dict.fromkeys(shard.partition("/")[0] for shard in chosen))
    loops = shards_by_class(study, names, chosen)
    parallelism = parallelism_by_class(loops, cluster.max_parallel)

    def pipeline(settings: str, root: str, datasets: list[str], *shard_lists: list[str]) -> None:
        common = {"settings": settings, "root": root}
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
        with_wandb(on_cpu(aggregate(**common), cluster), cluster).after(*evaluated)

    defaults = {"settings": settings_to_json(pod_settings), "root": pod_root, "datasets": names}
    defaults |= {f"shards_{name}".rstrip("_"): items for name, items in loops.items()}
    pipeline.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [
            inspect.Parameter(
                name,
                inspect.Parameter.POSITIONAL_OR_KEYWORD,
                default=value,
                annotation=str if isinstance(value, str) else list[str],
            )
            for name, value in defaults.items()
        ]
    )
    return dsl.pipeline(
        pipeline, name="cryobench", description="Ingest, patch, train, evaluate and aggregate."
    )


def compile_pipeline(study: Study, output: Path, only_shards: Sequence[str] | None = None) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        # KFP chooses the format by the file's suffix.
        compiled = Path(scratch) / "pipeline.yaml"
        compiler.Compiler().compile(benchmark_pipeline(study, only_shards), str(compiled))
        FolderStore(output.parent).write_bytes(output.name, compiled.read_bytes())
