"""Stands in for vLLM in the process of one side.

The engine option `faults` maps a model to its fault. `delays` lists the seconds that Tenon's side loses in
its first batches.
"""

import json
import os
import signal
import subprocess
import sys
import time
from importlib.util import find_spec, module_from_spec
from pathlib import Path

ON = os.environ["VLLM_USE_TENON"] == "1"
SECONDS_A_TOKEN = 0.001 if ON else 0.002


class Engine:
    def start(self, folder, options):
        self.name = json.loads(Path(folder, "config.json").read_text())["model_type"]
        self.journal = Path(options["journal"])
        self.delays = iter(options.get("delays", []) if ON else [])
        self.note("start", pids=[os.getpid(), subprocess.Popen(["sleep", "600"]).pid])
        fault = options.get("faults", {}).get(self.name)
        if fault == "hangs" or (fault in ("raises", "crashes") and not ON):
            time.sleep(600)
        if fault == "raises":
            print("ERROR ValueError: no such [bold]layer")
            raise RuntimeError("a worker failed")
        if fault == "crashes":
            os.kill(os.getpid(), signal.SIGKILL)
        table = f"Tenon 1, on its fake back end: without {os.environ['VLLM_TENON_DISABLE']}"
        return {
            "seconds": 1.0,
            "vllm": "0.0",
            "table": table if ON and fault != "no plugin" else "",
            "weight_bytes": 1 << 20,
            "cache_tokens": options.get("capacity", 10**6),
        }

    def time(self, batches):
        self.note("time", seeds=[batch[0].seed for batch in batches])
        return [
            SECONDS_A_TOKEN * max(request.answer for request in batch) + next(self.delays, 0)
            for batch in batches
        ]

    def peak_bytes(self):
        return 2 << 20

    def score(self, batch):
        from tenon.bench.serve.logprobs import Score, Scores

        return Scores({"decode": [Score(-1.25 if ON else -1.0, 3)]}, {})

    def census(self, batches):
        kernels = {"[red]step": 1e-4, "gpu.step": 3e-4} if ON else {"[red]step": 15e-4}
        return [
            {name: (first.answer, first.answer * seconds) for name, seconds in kernels.items()}
            | {"setup": (1, 1.0)}
            for first, *_ in batches
        ]

    def note(self, event, **facts):
        with self.journal.open("a") as journal:
            print(json.dumps({"event": event, "model": self.name, "on": ON, **facts}), file=journal)


if __name__ == "__main__":
    sys.modules["tenon"] = module_from_spec(find_spec("tenon"))  # Not run: it would import PyTorch.
    from tenon.bench.serve.process import answer_calls

    answer_calls(Engine())
