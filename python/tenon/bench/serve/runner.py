"""Runs the models wave by wave. Engines start and warm up together, but only one at a time is measured."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

from tenon.bench.serve.comparison import Comparison
from tenon.bench.serve.host import Host
from tenon.bench.serve.plan import Job, Settings, make_waves
from tenon.bench.serve.process import Process, settle
from tenon.bench.serve.results import Report, Side


def run(
    jobs: list[Job], settings: Settings, host: Host, logs: Path, changed: Callable[[Report, str], None]
) -> Report:
    """Call `changed` with the report so far and a line of progress. A model's failure is recorded in it."""
    report = Report([])
    comparisons = {}
    for number, job in enumerate(jobs, 1):
        folder = logs / "-".join([str(number), *re.findall(r"\w+", job.model.name[-60:])])
        comparisons[job] = Comparison(job, settings, host, folder, lambda text: changed(report, text))
        report.models.append(comparisons[job].result)
    for wave in make_waves(jobs, host):
        sides = {comparisons[job]: sides for job, sides in wave if comparisons[job].result.error is None}
        _run_wave(sides, settings.census)
    changed(report, "finished")
    return report


def _run_wave(wave: dict[Comparison, tuple[Side, ...]], with_census: bool) -> None:
    engines: list[Process] = []
    try:
        for comparison, sides in wave.items():
            for side in sides:
                engines.append(comparison.start(side, among=sum(map(len, wave.values()))))
        settle(engines)
        for comparison in wave:
            _join(engine for engine in engines if engine.connection.closed)  # Those of a model that failed.
            comparison.time()
        for comparison in wave:
            comparison.score()
        settle(engines)
        for comparison in wave:
            if with_census:  # It comes last, since a profiler slows a process for good.
                comparison.take_census()
            comparison.finish()
    finally:
        _join(engines)


def _join(engines: Iterable[Process]) -> None:
    engines = list(engines)
    for engine in engines:
        engine.stop()
    for engine in engines:
        engine.join()
