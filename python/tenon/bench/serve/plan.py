"""Settles each model's workload and engine options, and which engines run at the same time."""

import dataclasses
from typing import Any

from tenon.bench.serve import builtin, footprint
from tenon.bench.serve.host import Host
from tenon.bench.serve.models import Model, context_of, text_config
from tenon.bench.serve.results import SIDES, Side
from tenon.bench.serve.workloads import ON_A_GPU, Workload

_GPU_OVERHEAD = 4 << 30  # The context, graphs and activations.
_CPU_OVERHEAD = 2 << 30
_CPU_CACHE = 4 << 30  # Where the config does not tell. vLLM's default is nearly all of the memory.
_LARGEST_BLOCK = 128


@dataclasses.dataclass(frozen=True)
class Settings:
    """What the user asks for. `options` are keywords of `vllm.LLM`, and override the command's."""

    workload: Workload
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    disable: tuple[str, ...] = ()
    enable: tuple[str, ...] = ()
    rounds: int | None = None
    census: bool = False
    alone: bool = False
    timeout: float = 1800

    @property
    def ranks(self) -> int:
        return int(
            self.options.get("tensor_parallel_size", 1) * self.options.get("pipeline_parallel_size", 1)
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """`pair_bytes` is what both engines take together, or None if each needs the device to itself."""

    model: Model
    workload: Workload
    options: dict[str, Any]
    pair_bytes: int | None


Wave = list[tuple[Job, tuple[Side, ...]]]


def make_job(model: Model, settings: Settings, host: Host) -> Job:
    given = settings.options
    config = text_config(model.config | given.get("hf_overrides", {}))
    limit = given.get("max_model_len") or context_of(config)
    workload = settings.workload.clipped(limit) if limit else settings.workload
    length = max(workload.longest, workload.step_tokens + 8)
    options = {
        "skip_tokenizer_init": model.seeded or not model.has_tokenizer,
        "max_model_len": min(length, limit or length),
        "max_num_seqs": workload.sequences,
        "max_num_batched_tokens": workload.step_tokens,
    }
    if model.seeded:
        options["load_format"] = "dummy"

    cache = given.get("kv_cache_memory_bytes") or _cache_bytes(model, config, workload, settings, host)
    pair_bytes = _pair_bytes(model, config, cache, settings, host)
    if pair_bytes is not None:
        # The share is used only for a check that so much is free.
        options |= {"kv_cache_memory_bytes": cache, "gpu_memory_utilization": 0.05}
    elif not host.on_gpu and "gpu_memory_utilization" not in given:
        options["kv_cache_memory_bytes"] = cache or _CPU_CACHE
    return Job(model, workload, options | given, pair_bytes)


def make_waves(jobs: list[Job], host: Host) -> list[Wave]:
    """Put each pair in the first wave with room for it, and each engine that cannot share in its own."""
    waves: list[Wave] = []
    for job in jobs:
        if job.pair_bytes is None:
            waves += [[(job, (side,))] for side in SIDES]
        elif wave := next((wave for wave in waves if _has_room(wave, job, host)), None):
            wave.append((job, SIDES))
        else:
            waves.append([(job, SIDES)])
    return waves


def floor_and_goal(job: Job, cell: str, host: Host) -> tuple[float | None, float | None]:
    if not host.has_floors:
        return None, None
    built_in = job.model.built_in
    standard = (
        dataclasses.replace(job.workload, batches=ON_A_GPU.batches, skip=()) == ON_A_GPU
        and job.options.get("kv_cache_dtype", "auto") == "auto"
        and job.options.get("tensor_parallel_size", 1) == 1
        and "hf_overrides" not in job.options
    )
    if built_in and standard and cell in builtin.CELLS:
        index = builtin.CELLS.index(cell)
        return built_in.floors[index], built_in.goals[index]
    return builtin.GENERAL_FLOOR, None


def _has_room(wave: Wave, job: Job, host: Host) -> bool:
    sizes = [job.pair_bytes, *(other.pair_bytes for other, _ in wave)]
    return None not in sizes and sum(filter(None, sizes)) <= host.free_bytes and 2 * len(sizes) <= host.cores


def _cache_bytes(
    model: Model, config: dict[str, Any], workload: Workload, settings: Settings, host: Host
) -> int | None:
    """Return the size of a cache in which no request of the workload waits for room."""
    try:
        per_token = footprint.cache_bytes_per_token(config, settings.options.get("tensor_parallel_size", 1))
    except ValueError:
        return None
    if model.built_in and host.on_gpu and _fits_built_in_cache(workload):
        return model.built_in.cache_gib << 30
    mixed = workload.sequences * (sum(workload.prompts) // 2 + workload.answers[1])
    longest = settings.options.get("max_model_len") or max(workload.longest, workload.step_tokens)
    tokens: int = max(mixed, longest, *(task.cached_tokens for task in workload.tasks()))
    return per_token * (tokens + (workload.sequences + 2) * _LARGEST_BLOCK)


def _fits_built_in_cache(workload: Workload) -> bool:
    most = max(task.cached_tokens for task in ON_A_GPU.tasks())
    return all(task.cached_tokens <= most for task in workload.tasks())


def _pair_bytes(
    model: Model, config: dict[str, Any], cache: int | None, settings: Settings, host: Host
) -> int | None:
    if cache is None or settings.alone or "gpu_memory_utilization" in settings.options:
        return None
    try:
        weights = model.weight_bytes or footprint.weight_bytes(config)
    except ValueError:
        return None
    if host.on_gpu:
        engine = weights * 1.05 / settings.ranks + cache + _GPU_OVERHEAD
    else:
        engine = weights * 1.05 + (cache + _CPU_OVERHEAD) * settings.ranks
    return int(2 * engine) if 2 * engine <= host.free_bytes else None
