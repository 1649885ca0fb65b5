"""Find out whether a model is faster with Tenon: run the installed vLLM with the plugin off and on, and
compare decode steps, prefill, a mixed workload, start-up, memory and log-probabilities. The exit status is 1
if an engine fails; a ratio below 1 is only shown.
"""

import argparse
import dataclasses
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tenon._console import stdout_console
from tenon.bench.serve import results, runner, table
from tenon.bench.serve.builtin import BUILT_IN
from tenon.bench.serve.host import Host, find_host
from tenon.bench.serve.models import find_model
from tenon.bench.serve.plan import Job, Settings, make_job
from tenon.bench.serve.results import Report
from tenon.bench.serve.workloads import ON_A_CPU, ON_A_GPU, PARTS, Workload
from tenon.cli._options import output_path, plot_path, positive, require_two_files, text

_COUNTS = "tensor_parallel_size", "pipeline_parallel_size", "max_model_len", "kv_cache_memory_bytes"
_NOT_OPTIONS = {
    "model": "name it as MODEL",
    "worker_extension_cls": "the benchmark has its own",
    "max_num_seqs": "use --sequences",
    "max_num_batched_tokens": "use --step-tokens",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models",
        nargs="*",
        type=text,
        metavar="MODEL",
        help=f"a name on the Hub, a folder, a config.json (seeded weights), or {', '.join(BUILT_IN)}",
    )
    parser.add_argument("--model", action="append", type=text, help="the same as MODEL")

    add = parser.add_argument_group("engines").add_argument
    add("--kv-cache-dtype", type=text, metavar="TYPE", help="the cache's type on both sides, such as fp8")
    add("--tp", "--tensor-parallel-size", type=positive, metavar="N", help="tensor-parallel ranks")
    add("--disable", type=_families, metavar="FAMILIES", help="leave these to vLLM, such as norm,moe")
    add("--enable", type=_families, metavar="FAMILIES", help="take these even where Tenon would not")
    add(
        "--engine",
        action="append",
        type=_engine_option,
        metavar="KEY=VALUE",
        help="a keyword of vllm.LLM for both sides, such as enforce_eager=true; VALUE is JSON or text",
    )
    add("--alone", action="store_true", help="run one engine at a time, and let vLLM size its cache")
    add("--timeout", type=positive, default=1800, metavar="S", help="give up on a silent engine (1800)")

    add = parser.add_argument_group("workloads (defaults on a GPU; a CPU's are smaller)").add_argument
    add("--batches", type=_batches, metavar="N,N", help="decode batch sizes (1,8,32,128)")
    add("--context", type=positive, metavar="N", help="tokens before the decode steps (1024)")
    add("--steps", type=positive, metavar="N", help="decode steps timed in a round (64)")
    add("--prefill", type=_product, metavar="NxLENGTH", help="the prompts of the prefill (2x4096)")
    add("--requests", type=positive, metavar="N", help="requests of the mixed workload (384)")
    add("--prompts", type=_range, metavar="MIN-MAX", help="their prompts' lengths (100-1500)")
    add("--answers", type=_range, metavar="MIN-MAX", help="their answers' lengths (32-256)")
    add("--sequences", type=positive, metavar="N", help="the most sequences in a step (128)")
    add("--step-tokens", type=positive, metavar="N", help="the most tokens in a step (8192)")
    add("--skip", type=_parts, metavar="PARTS", help=f"leave out some of {','.join(PARTS)}")
    add("--rounds", type=positive, metavar="N", help="timed rounds (1 to 12, by how long they take)")

    add = parser.add_argument_group("output").add_argument
    add("--census", action="store_true", help="list each side's kernels in a decode step and in the prefill")
    add("--json", type=output_path, metavar="FILE", help="write the results as JSON, as they come")
    add("--plot", type=plot_path, metavar="FILE", help="draw the ratios (.png, .svg, .pdf)")
    add("--logs", type=Path, metavar="FOLDER", help="keep the engines' logs here (default: only on failure)")
    add("--from", dest="saved", nargs="+", type=Path, metavar="FILE", help="show saved results; run nothing")


def run(args: argparse.Namespace) -> int:
    names = list(dict.fromkeys([*args.models, *(args.model or ())]))
    if bool(names) == bool(args.saved):
        raise ValueError(f"expected either a MODEL, such as {next(iter(BUILT_IN))}, or --from")
    require_two_files(args)
    if args.json and any(args.json.resolve() == Path(name).expanduser().resolve() for name in names):
        raise ValueError(f"--json would replace the model's config, {args.json}")

    if args.saved:
        report = Report([model for path in args.saved for model in results.load(path).models])
    else:
        report = _measure(names, args)
    if args.saved and args.json:
        report.save(args.json)
    console = stdout_console()
    for model in report.models:
        table.print_model(console, model)

    failures = (
        [] if args.saved else [f"{model.name}: {model.error}" for model in report.models if model.error]
    )
    if args.plot and (not failures or any(cell.ratio for model in report.models for cell in model.cells)):
        from tenon.bench.serve import plot

        plot.draw(report).savefig(args.plot, dpi=150)
    if failures:
        raise RuntimeError("; ".join(failures))
    return 0


def _measure(names: list[str], args: argparse.Namespace) -> Report:
    began = time.monotonic()
    settings = _settings(args)
    host = find_host(settings.ranks)
    settings = dataclasses.replace(settings, workload=_workload(args, host))
    jobs = [_job(name, settings, host) for name in names]

    def changed(report: Report, progress: str) -> None:
        if args.json:
            report.save(args.json)
        minutes, seconds = divmod(int(time.monotonic() - began), 60)
        print(f"[{minutes:2}:{seconds:02}] {progress}", file=sys.stderr, flush=True)

    logs = args.logs or Path(tempfile.mkdtemp(prefix="tenon-serve-"))
    logs.mkdir(parents=True, exist_ok=True)
    report = runner.run(jobs, settings, host, logs, changed)
    if not args.logs and all(model.complete for model in report.models):
        shutil.rmtree(logs)
    return report


def _settings(args: argparse.Namespace) -> Settings:
    named = {"kv_cache_dtype": args.kv_cache_dtype, "tensor_parallel_size": args.tp}
    options = dict(args.engine or ()) | {key: value for key, value in named.items() if value}
    disable = _inherited("VLLM_TENON_DISABLE") if args.disable is None else args.disable
    enable = _inherited("VLLM_TENON_ENABLE") if args.enable is None else args.enable
    if both := [family for family in disable if family in enable]:
        raise ValueError(f"{both[0]} is both disabled and enabled")
    return Settings(ON_A_GPU, options, disable, enable, args.rounds, args.census, args.alone, args.timeout)


def _inherited(variable: str) -> tuple[str, ...]:
    try:
        return _families(os.environ.get(variable, ""))
    except argparse.ArgumentTypeError as error:
        raise ValueError(f"{variable} {error}") from error


def _workload(args: argparse.Namespace, host: Host) -> Workload:
    fields = (field.name for field in dataclasses.fields(Workload))
    given = {name: getattr(args, name) for name in fields if getattr(args, name) is not None}
    workload = dataclasses.replace(ON_A_GPU if host.on_gpu else ON_A_CPU, **given)
    if args.sequences and not args.batches:
        batches = tuple(batch for batch in workload.batches if batch <= args.sequences)
        workload = dataclasses.replace(workload, batches=batches)
    sequences = max(workload.sequences, *workload.batches)
    if args.sequences and sequences > args.sequences:
        raise ValueError(f"--batches has {sequences}, expected at most --sequences, {args.sequences}")
    if workload.step_tokens < sequences:
        raise ValueError(f"--step-tokens is {workload.step_tokens}, expected at least {sequences}")
    return dataclasses.replace(workload, sequences=sequences)


def _job(name: str, settings: Settings, host: Host) -> Job:
    try:
        return make_job(find_model(name, settings.options), settings, host)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from error


def _some_of(value: str, known: Sequence[str]) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(filter(None, map(str.strip, value.split(",")))))
    if unknown := [name for name in names if name not in known]:
        raise argparse.ArgumentTypeError(f"names {unknown[0]!r}, expected some of {', '.join(known)}")
    return names


def _families(value: str) -> tuple[str, ...]:
    from tenon.vllm._switches import FAMILIES

    return _some_of(value, FAMILIES)


def _parts(value: str) -> tuple[str, ...]:
    return _some_of(value, PARTS)


def _batches(value: str) -> tuple[int, ...]:
    return tuple(sorted({positive(each.strip()) for each in value.split(",")}))


def _product(value: str) -> tuple[int, int]:
    count, cross, length = value.partition("x")
    if not cross:
        raise argparse.ArgumentTypeError(f"is {value!r}, expected a count and a length, such as 2x4096")
    return positive(count), positive(length)


def _range(value: str) -> tuple[int, int]:
    first, dash, last = value.partition("-")
    least, most = positive(first), positive(last if dash else first)
    if least > most:
        raise argparse.ArgumentTypeError(f"is {value!r}, expected the smaller number first")
    return least, most


def _engine_option(option: str) -> tuple[str, Any]:
    key, equals, written = option.partition("=")
    key = key.lstrip("-").replace("-", "_")
    if not equals or not key.isidentifier():
        raise argparse.ArgumentTypeError(f"is {option!r}, expected KEY=VALUE")
    if key in _NOT_OPTIONS:
        raise argparse.ArgumentTypeError(f"cannot set {key}: {_NOT_OPTIONS[key]}")
    value = positive(written) if key in _COUNTS else _json_or_text(written)
    if key == "hf_overrides" and not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"{key} is {written!r}, expected a JSON object")
    return key, value


def _json_or_text(written: str) -> Any:
    try:
        return json.loads(written.lower() if written in ("True", "False") else written, parse_constant=str)
    except ValueError as error:
        if written.startswith(("{", "[")):
            raise argparse.ArgumentTypeError(f"{written!r} is not JSON: {error}") from error
        return written
