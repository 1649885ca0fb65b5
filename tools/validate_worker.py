"""The pytest plugin of validate.py: what an xdist worker does when a kernel goes wrong."""

import faulthandler
import os
import signal
import sys

import pytest

if "PYTEST_XDIST_WORKER" in os.environ:  # When the run is stopped, the stack names the test that hung.
    faulthandler.register(signal.SIGINT, os.dup(2), all_threads=False, chain=True)


@pytest.hookimpl(trylast=True)  # The failure has then been sent.
def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    """After an illegal access every CUDA call of the process fails, so xdist must start another."""
    if report.failed and (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)
