"""Answer a prompt greedily with a model that `tenon.transformers` serves, on the GPU if Tenon has one.

The answer goes to standard output; the speed and the census go to standard error.
"""

import argparse
import sys
import time
from contextlib import nullcontext
from typing import Any

import torch
from rich.console import Console

from tenon._accuracy.greedy import make_greedy
from tenon._census import take_census
from tenon._console import census_table
from tenon.cli._options import SCHEMES, add_model, best_backend, config_and_tokenizer, positive, require, text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", metavar="PROMPT", type=text, help="the user's message")
    add_model(parser)
    parser.add_argument(
        "--max-new-tokens", type=positive, default=256, metavar="N", help="stop after N tokens (default 256)"
    )
    parser.add_argument(
        "--quantize",
        choices=SCHEMES,
        help="quantise the decoder layers' linear layers and experts, or (mxfp4) the experts alone",
    )
    parser.add_argument("--kv-cache", choices=("fp8",), help="keep a DeepSeek model's latent cache in fp8")
    parser.add_argument(
        "--census", action="store_true", help="list which kernels ran, how often and for how long"
    )


def run(args: argparse.Namespace) -> int:
    """Stream the answer, then report."""
    require("transformers", "transformers")
    from tenon.transformers import load
    from tenon.transformers._mla import census_note

    backend = best_backend()
    device = torch.device(backend.device_type)
    _, tokenizer = config_and_tokenizer(args.model)
    model = load(args.model, device=device, quantize=args.quantize, kv_cache=args.kv_cache)
    prompt = _encode(tokenizer, args.prompt).to(device)
    make_greedy(model)
    if device.type != "cpu":
        model.generate(**prompt, max_new_tokens=2)  # Loads the kernels and captures the graph, untimed.

    with take_census(device) if args.census else nullcontext() as census:
        stream = _TimedStream(tokenizer)
        model.generate(**prompt, max_new_tokens=args.max_new_tokens, streamer=stream)

    speed = _speed(prompt["input_ids"].shape[1], stream.times)
    print(f"\n{speed}\nback end: {backend.name} ({backend.devices[0]})", file=sys.stderr)
    if census is not None:
        Console(stderr=True, markup=False, highlight=False).print("", census_table(census))
        if note := census_note(model):
            print(note, file=sys.stderr)
    return 0


def _encode(tokenizer: Any, prompt: str) -> Any:
    """Apply the chat template. A base model has none, and continues the prompt as it stands."""
    if tokenizer.chat_template is None:
        tokens = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    else:
        messages = [{"role": "user", "content": prompt}]
        tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    if tokens["input_ids"].numel() == 0:
        raise ValueError("PROMPT gives no tokens; does the model come with its tokenizer?")
    return tokens


class _TimedStream:
    """Prints the answer as it comes. `times` has the arrival of the prompt, then that of each new token."""

    def __init__(self, tokenizer: Any) -> None:
        from transformers import TextStreamer

        self._printer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        self._printer.put(tokens)

    def end(self) -> None:
        self._printer.end()


def _speed(prompt_tokens: int, times: list[float]) -> str:
    start, first, *rest = times
    prefill = f"prompt: {prompt_tokens} tokens, {prompt_tokens / (first - start):.1f} tokens/s"
    if not rest:
        return f"{prefill}\nanswer: 1 token"
    return f"{prefill}\nanswer: {len(rest) + 1} tokens, {len(rest) / (rest[-1] - first):.1f} tokens/s"
