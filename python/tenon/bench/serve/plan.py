"""Settles each model's workload and engine options, and which engines run at the same time."""

import contextlib
import dataclasses
from typing import Any

from tenon.bench.serve import builtin, footprint
from tenon.bench.serve.host import Host
from tenon.bench.serve.models import Model, context_of, text_config
from tenon.bench.serve.results import SIDES, Side
from tenon.bench.serve.workloads import ON_A_GPU, Task, Workload

_GPU_OVERHEAD = 4 << 30  # The context, graphs and activations.
_CPU_OVERHEAD = 2 << 30
_CPU_CACHE = 4 << 30  # Where the config does not tell. vLLM's default is nearly all of the memory.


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
    """`pair_bytes` is what both engines take together, or None if each needs the device to itself.

    `state_tokens` is the room that a sequence's recurrent states take in the cache.
    """

    model: Model
    workload: Workload
    options: dict[str, Any]
    pair_bytes: int | None
    state_tokens: int = 0

    def fits(self, task: Task, capacity: int) -> bool:
        """vLLM's `capacity` is in tokens of the longest sequences, each of which has its states only once."""
        length: int = self.options["max_model_len"]
        return task.cached_tokens(self.state_tokens) * length <= capacity * (length + self.state_tokens)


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

    cache, state, ranks = given.get("kv_cache_memory_bytes"), 0, given.get("tensor_parallel_size", 1)
    with contextlib.suppress(ValueError):  # The config does not tell.
        state = footprint.state_tokens(config, ranks)
        per_token = footprint.cache_bytes_per_token(config, ranks)
        cache = cache or _built_in_cache(model, workload, host) or per_token * _tokens(workload, state, given)
    pair_bytes = _pair_bytes(model, config, cache, settings, host)
    if pair_bytes is not None:
        # The share is used only for a check that so much is free.
        options |= {"kv_cache_memory_bytes": cache, "gpu_memory_utilization": 0.05}
    elif not host.on_gpu and "gpu_memory_utilization" not in given:
        options["kv_cache_memory_bytes"] = cache or _CPU_CACHE
    return Job(model, workload, options | given, pair_bytes, state)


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


def _tokens(workload: Workload, state: int, options: dict[str, Any]) -> int:
    """Return the size of a cache in which no request of the workload waits for room."""
    mixed = workload.sequences * (sum(workload.prompts) // 2 + workload.answers[1])
    longest = options.get("max_model_len") or max(workload.longest, workload.step_tokens)
    tokens: int = max(mixed, longest, *(task.cached_tokens() for task in workload.tasks()))
    return tokens + (workload.sequences + 2) * (footprint.LARGEST_BLOCK + state)


def _built_in_cache(model: Model, workload: Workload, host: Host) -> int | None:
    gibibytes = model.built_in.cache_gib if model.built_in else None
    most = max(task.cached_tokens() for task in ON_A_GPU.tasks())
    if gibibytes and host.on_gpu and all(task.cached_tokens() <= most for task in workload.tasks()):
        return gibibytes << 30
    return None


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
