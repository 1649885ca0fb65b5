"""Measure a model's accuracy in transformers with Tenon off and on: lm-eval's GSM8K (5-shot), and the more
sensitive KL divergence and top-1 agreement with Tenon off, on the same text. A last check reads a long text
in chunks, through a sliding window.
"""

import argparse
import gc
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tenon._accuracy.divergence import CHUNK, divergence, predictions, with_window
from tenon._accuracy.gsm8k import Gsm8k
from tenon._accuracy.problems import read_problems
from tenon._console import new_table, stdout_console
from tenon.cli._options import (
    SCHEMES,
    add_model,
    best_backend,
    config_and_tokenizer,
    output_path,
    positive,
    require,
)

_PASSAGE = 512


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument(
        "--data", type=Path, metavar="FILE", help="GSM8K as JSON lines (default: the Hugging Face Hub's)"
    )
    parser.add_argument("--limit", type=positive, metavar="N", help="score only the first N problems")
    parser.add_argument(
        "--quantize", nargs="+", choices=SCHEMES, default=[], help="add a row for each of these schemes"
    )
    parser.add_argument("--fp32", action="store_true", help="run in fp32 when Tenon is off")
    for flag, default, meaning in (
        ("--batch", 8, "problems solved at once"),
        ("--tokens", 2048, "tokens for the divergence"),
        ("--context", 4096, "tokens of the long text"),
    ):
        parser.add_argument(
            flag, type=positive, default=default, metavar="N", help=f"{meaning} (default {default})"
        )
    parser.add_argument("--json", type=output_path, metavar="FILE", help="write the results as JSON")


def run(args: argparse.Namespace) -> int:
    """Load one model at a time, and print the results at the end."""
    problems = None if args.data is None else read_problems(args.data)
    if args.json and args.data and args.json.resolve() == args.data.resolve():
        raise ValueError(f"--json and --data both name {args.json}, expected two files")
    require("lm_eval", "eval")
    import transformers

    from tenon.transformers import accelerate
    from tenon.transformers._load import check_16_bit

    config, tokenizer = config_and_tokenizer(args.model)
    check_16_bit(args.model)
    backend = best_backend()
    dtype = torch.float16 if config.dtype == torch.float16 else torch.bfloat16
    stock_dtype = torch.float32 if args.fp32 else dtype

    def stock(config: Any = config, dtype: torch.dtype = stock_dtype) -> Any:
        gc.collect()  # An accelerated model refers to itself.
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(args.model, config=config, dtype=dtype)
        return model.to(backend.device_type)

    def ours(config: Any = config, scheme: Any = None) -> Any:
        return accelerate(stock(config, dtype), quantize=scheme)

    gsm8k = Gsm8k(problems, args.limit)
    ids = torch.tensor(tokenizer(gsm8k.text(), verbose=False).input_ids)
    passages = ids[: args.tokens].split(min(_PASSAGE, config.max_position_embeddings))
    loaders: dict[str, Callable[[], Any]] = {f"off, {_name(stock_dtype)}": stock, _name(dtype): ours}
    for scheme in args.quantize:
        loaders[scheme] = lambda scheme=scheme: ours(scheme=scheme)  # type: ignore[misc]
    rows = _compare(loaders, gsm8k, tokenizer, passages, args.batch)

    long_ids = ids[: min(args.context, config.max_position_embeddings)]
    windowed = with_window(config, max(len(long_ids) * 3 // 10, 1))
    long = divergence(*(predictions(load(windowed), long_ids, every=4) for load in (stock, ours)))

    report = {
        "model": args.model,
        "backend": backend.name,
        "problems": gsm8k.count,
        "tokens": sum(map(len, passages)),
        "rows": rows,
        "long_context": {
            "tokens": len(long_ids),
            "window": getattr(windowed, "sliding_window", None),
            **long._asdict(),
        },
    }
    _print(report)
    if args.json:
        args.json.write_text(json.dumps(report, indent=2))
    return 0


def _compare(
    loaders: dict[str, Callable[[], Any]],
    gsm8k: Gsm8k,
    tokenizer: Any,
    passages: tuple[Tensor, ...],
    batch: int,
) -> dict[str, dict[str, Any]]:
    """The first model is the one that the others diverge from."""
    rows, first = {}, None
    for name, load in loaders.items():
        print(f"Tenon {name}", file=sys.stderr)
        model = load()
        logits = torch.cat([predictions(model, passage) for passage in passages])
        first = logits if first is None else first
        strict, flexible = (score._asdict() for score in gsm8k.scores(model, tokenizer, batch))
        rows[name] = {"strict": strict, "flexible": flexible, **divergence(first, logits)._asdict()}
        del model
    return rows


def _name(dtype: torch.dtype) -> str:
    return {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}[dtype]


def _print(report: dict[str, Any]) -> None:
    def percent(score: dict[str, Any]) -> str:
        return f"{score['mean']:.1%}" + ("" if score["error"] is None else f" ± {score['error']:.1%}")

    table = new_table(["Tenon"], ["GSM8K, strict", "GSM8K, flexible", "KL, nats/token", "Top-1"])
    for name, row in report["rows"].items():
        table.add_row(
            name, percent(row["strict"]), percent(row["flexible"]), f"{row['kl']:.2e}", f"{row['top1']:.1%}"
        )
    long = report["long_context"]
    window = f"a window of {long['window']}" if long["window"] else "no window, as this architecture has none"
    console = stdout_console()
    console.print("{model} on {backend}: {problems} problems, and {tokens} tokens".format(**report), table)
    console.print(f"{long['tokens']} tokens in chunks of {CHUNK}, with {window}:", end=" ")
    console.print(f"KL {long['kl']:.2e}, top-1 {long['top1']:.1%}")
