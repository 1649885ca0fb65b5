"""The pytest plugin of validate.py. It writes a line of JSON for each event, so that a crash loses nothing.

Tests that the file already shows as started are left out, so a second process carries on after a crash.
"""

import json
from pathlib import Path

import pytest


class _Recorder:
    def __init__(self, path: Path) -> None:
        self._path = path

    def _write(self, test: str, state: str, message: str = "") -> None:
        with self._path.open("a") as file:
            print(json.dumps([test, state, message]), file=file)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        events = map(json.loads, self._path.read_text().splitlines())
        started = {test for test, state, _ in events if state != "not run"}
        items[:] = [item for item in items if item.nodeid not in started]
        for item in items:
            self._write(item.nodeid, "not run")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._outcome(report)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._write(nodeid, "running")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._outcome(report)

    def _outcome(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        details = report.longrepr  # Those of a skip are its file, its line and its reason.
        message = details[2] if isinstance(details, tuple) else report.longreprtext
        self._write(report.nodeid, report.outcome, message.removeprefix("Skipped: "))


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--events", type=Path, metavar="FILE", help="append each test's events to this file")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Recorder(config.getoption("events")))
