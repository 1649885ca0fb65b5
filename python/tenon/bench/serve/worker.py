"""The part of the benchmark inside vLLM's workers, each of which imports it before it builds the model."""

import contextlib
import dataclasses
import logging
import re
import resource
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from tenon._census import Census, take_census
from tenon.bench.serve.kernel_names import readable_name
from tenon.bench.serve.seeding import seed

_TABLE_HEADING = re.compile(r"Tenon \S+, on its \S+ back end")


@dataclasses.dataclass
class _Seen:
    """What this worker met as it loaded the model."""

    tables: list[str] = dataclasses.field(default_factory=list)
    fingerprints: dict[str, str] | None = dataclasses.field(default_factory=dict)
    weight_bytes: int = 0


_seen = _Seen()
_load_checkpoint, _load_dummy = DefaultModelLoader.load_weights, DummyModelLoader.load_weights


class Probe:
    """vLLM mixes this class into its worker, and `collective_rpc` reaches its methods."""

    device: torch.device
    model_runner: Any
    cache_config: Any

    def tenon_started(self) -> dict[str, Any]:
        weight_bytes = _seen.weight_bytes
        if self.device.type != "cpu":
            weight_bytes = self.model_runner.model_memory_usage
            torch.cuda.reset_peak_memory_stats(self.device)
        return {"table": "\n\n".join(_seen.tables), "weight_bytes": int(weight_bytes)}

    def tenon_fingerprints(self) -> dict[str, str] | None:
        return _seen.fingerprints

    def tenon_peak_bytes(self) -> int:
        if self.device.type == "cpu":
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        if getattr(self.cache_config, "enable_extensible_kv_cache", False):  # It is outside PyTorch's pool.
            free, total = torch.cuda.mem_get_info(self.device)
            return total - free
        return torch.cuda.max_memory_reserved(self.device)

    def tenon_start_census(self) -> None:
        self._tenon_profile = contextlib.ExitStack()
        profile = _operator_census() if self.device.type == "cpu" else take_census(self.device, readable_name)
        self._tenon_census = self._tenon_profile.enter_context(profile)

    def tenon_end_census(self) -> Census:
        self._tenon_profile.close()
        return self._tenon_census


@contextlib.contextmanager
def _operator_census() -> Iterator[Census]:
    """On a CPU, Tenon's own count of calls would leave the stock side empty."""
    census: Census = {}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        yield census
    census.update(
        {each.key: (each.count, each.self_cpu_time_total / 1e6) for each in profiler.key_averages()}
    )


def _keep_table(record: logging.LogRecord) -> bool:
    if _TABLE_HEADING.match(message := record.getMessage()):
        _seen.tables.append(message)
    return True


def _count_weights(model: nn.Module) -> None:
    """vLLM goes on to move a CPU's weights where PyTorch cannot see them."""
    _seen.weight_bytes += sum(parameter.nbytes for parameter in model.parameters())


def _load_and_count(loader: Any, model: nn.Module, model_config: Any) -> None:
    _load_checkpoint(loader, model, model_config)
    _count_weights(model)


def _load_seeded(loader: Any, model: nn.Module, model_config: Any) -> None:
    if any(parameter.is_meta for parameter in model.parameters()):  # They are quantised as they load.
        _load_dummy(loader, model, model_config)
        _seen.fingerprints = None
    else:
        fingerprints = seed(model, model_config.hf_text_config)
        if _seen.fingerprints is not None:
            _seen.fingerprints = fingerprints | _seen.fingerprints
    _count_weights(model)


DefaultModelLoader.load_weights, DummyModelLoader.load_weights = _load_and_count, _load_seeded
logging.getLogger("vllm.tenon").addFilter(
    _keep_table
)  # A handler would be lost when vLLM sets up its logging.
