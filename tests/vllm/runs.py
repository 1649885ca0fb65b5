"""Runs cases in vLLM's engine with the plugin on and off, in other processes, and judges what they give."""

import dataclasses
import functools
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tenon.bench.serve.builtin import BUILT_IN
from tests.vllm.checkpoints import write
from tests.vllm.prompts import VOCAB, largest_error, log_probabilities

# The kernels that run each kind of model on the CPU
DENSE = {"norm", "linear", "rope", "attention", "activation"}
MOE = DENSE - {"activation"} | {"route", "moe"}
MLA = DENSE | MOE | {"mla", "batched_linear"}
PACKED = {"packed_linear", "packed_moe"}

_SECONDS = 1200
_VARIABLES = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_DISABLE_COMPILE_CACHE": "1",
    "VLLM_USE_DEEP_GEMM": "0",  # It compiles for minutes, and vLLM's other kernels are as good a reference.
    "VLLM_TENON_ENABLE": "quant,moe",  # Every format is tested, whether or not it is faster on this card.
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}


@dataclasses.dataclass
class Case:
    """`kind` is a small checkpoint's, or the name of a model of `tenon bench serve`, which is then seeded.

    `kernels` are those that must run. Stock vLLM's rows must be within `stock`, if that is given. `slack`
    allows for a rounding that transformers does not do. `updates` are those of updates.py. Where a model
    picks its keys, a near-tie may move some rows far in any engine, so a `quantile` of the rows is judged.
    """

    kind: str
    scheme: str | None
    kernels: set
    stock: float | None = None
    slack: float = 0.0
    settings: dict = dataclasses.field(default_factory=dict)
    options: dict = dataclasses.field(default_factory=dict)
    updates: tuple = ()
    disable: str = ""
    as_on_a_gpu: str = ""
    caches_prefixes: bool = True
    quantile: float = 1.0


class Runs:
    """Each case has a process for each side if `process_each`. Otherwise all cases share those two."""

    def __init__(self, cases, folder, process_each):
        self._cases, self._folder = cases, folder
        self._models = {}
        self._pool, self._processes, self._done = ThreadPoolExecutor(max(os.cpu_count(), 2)), [], {}
        jobs = {name: self._job(case) for name, case in cases.items()}
        for tenon in (True, False):
            names = [name for name, case in cases.items() if tenon or case.stock]
            for group in [[name] for name in names] if process_each else [names]:
                done = self._pool.submit(self._run, tenon, {name: jobs[name] for name in group})
                self._done |= {(name, tenon): done for name in group}

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._pool.shutdown(wait=False, cancel_futures=True)
        for process in self._processes:
            process.kill()
        self._pool.shutdown()

    def _checkpoint(self, case):
        return self._folder / "-".join(map(str, (case.kind, case.scheme, *case.settings.values())))

    def _job(self, case):
        folder, options = self._checkpoint(case), case.options
        if case.kind in BUILT_IN:
            folder.mkdir(exist_ok=True)
            config = BUILT_IN[case.kind].config | {"vocab_size": VOCAB} | case.settings
            (folder / "config.json").write_text(json.dumps(config))
            options = options | {"load_format": "dummy"}
        elif folder not in self._models:
            self._models[folder] = write(folder, case.kind, case.scheme, **case.settings)
        fields = {field: getattr(case, field) for field in ("disable", "as_on_a_gpu", "updates")}
        return {"model": str(folder), "options": options, **fields}

    def _run(self, tenon, jobs):
        """Return the end of the process's log if it fails."""
        path = self._folder / f"{next(iter(jobs))}.{tenon}.jobs"
        jobs = {name: job if tenon else job | {"updates": ()} for name, job in jobs.items()}
        path.write_text(json.dumps({str(self._result_path(name, tenon)): job for name, job in jobs.items()}))
        with path.with_suffix(".log").open("w") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", "tests.vllm.engines", path],
                cwd=Path(__file__).parents[2],
                env=os.environ | _VARIABLES | {"VLLM_USE_TENON": str(int(tenon))},
                stdout=log,
                stderr=subprocess.STDOUT,
            )
        self._processes.append(process)
        return path.with_suffix(".log").read_text()[-4000:] if process.wait() else None

    def _result_path(self, name, tenon):
        return self._folder / f"{name}.{tenon}.json"

    def result(self, name, tenon=True):
        failure = self._done[name, tenon].result(_SECONDS)
        assert failure is None, failure
        result = json.loads(self._result_path(name, tenon).read_text())
        assert "error" not in result, result["error"]
        return result

    @functools.cached_property
    def _expected(self):
        """transformers' rows for each checkpoint, in bf16 and in fp32."""
        return {key: (log_probabilities(m), log_probabilities(m.float())) for key, m in self._models.items()}

    def assert_near_transformers(self, name):
        case = self._cases[name]
        rounded, exact = self._expected[self._checkpoint(case)]
        error, allowed = (
            largest_error(rows, exact, case.quantile) for rows in (self.result(name)["rows"], rounded)
        )
        print(f"{name}: {error:.3f}, and transformers {allowed:.3f}")
        assert allowed < 0.2, "the model is too chaotic to judge by"
        assert error < 2 * allowed + case.slack

    def assert_near_stock(self, name):
        ours, stock = self.result(name), self.result(name, tenon=False)
        error = largest_error(ours["rows"], stock["rows"])
        print(f"{name}: {error:.4f} from stock")
        assert stock["calls"] == {}
        assert error < self._cases[name].stock

    def assert_fresh_after(self, name, update):
        result = self.result(name)
        assert result["after"][update]["moved"] == []
        assert largest_error(result["after"][update]["rows"], result["rows"]) == 0
