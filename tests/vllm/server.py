"""Runs `vllm serve` on loopback, with Tenon's plugin on or off."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

VLLM = (sys.executable, "-m", "vllm.entrypoints.cli.main")
HOST = "127.0.0.1"
START_SECONDS = 900

# No usage statistics, and no socket beyond this machine.
PRIVATE = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": HOST, "GLOO_SOCKET_IFNAME": "lo"}


class Server:
    """Starts at once, so that several can load together. Leaving its `with` block ends its processes."""

    def __init__(self, model: str, *options: str, tenon: bool, log: Path, **variables: str) -> None:
        with socket.create_server((HOST, 0)) as probe:
            self.port = probe.getsockname()[1]
        self.log = log
        with log.open("w") as output:
            self._process = subprocess.Popen(
                [*VLLM, "serve", model, "--host", HOST, "--port", str(self.port), *options],
                env={**os.environ, **PRIVATE, "VLLM_USE_TENON": str(int(tenon)), **variables},
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(20)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def wait(self) -> None:
        """Return when the server answers."""
        deadline = time.monotonic() + START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(urllib.error.URLError, ConnectionError):
                self.request("/health")
                return
            time.sleep(0.5)
        raise RuntimeError(f"vllm serve did not start. Its log ends:\n{self.log.read_text()[-12000:]}")

    def request(self, path: str, body: Any = None) -> str:
        """GET the path, or POST `body` to it as JSON."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            f"http://{HOST}:{self.port}{path}", data, {"Content-Type": "application/json"}
        )
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with without_proxy.open(request, timeout=600) as response:
            return str(response.read().decode())
