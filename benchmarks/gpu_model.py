"""A model with Qwen3-8B's dimensions on a GPU: Tenon beside stock transformers.

  decode       speed of `generate`, against a static cache under torch.compile with CUDA graphs
  logits       error from an fp32 run, beside stock bf16's, with seeded random weights
  real         the same for the first layers of SmolLM2, on real text
  make-slice   write the small folder that `real` reads; needs the Hugging Face Hub but no GPU

Each prints results as they come, and exits with 1 if a target is missed. Compiling the peer takes minutes:
`decode --batch N --warm-up-only` fills Inductor's cache, and several can run side by side.
"""

import argparse
import copy
import json
import statistics
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from measure import begin, card, judge_logits, random_ids, show_census, time_generate, verdict
from torch import Tensor

from tenon._testing.models import QWEN3_8B, Heads, Model
from tenon._testing.text import SMOLLM2, forced_logits, text_for
from tenon.transformers import accelerate
from tenon.transformers._forward import CACHE_FIELD

TINY = Model("tiny", 128, Heads(4, 2, 32, 32), 256, layers=2, vocabulary=512)
LEAST_SPEED_UP = 1.2
SKIPPED_STEPS = 4  # Untimed at the start of every run, in case either side captures a graph there.


def random_model(args: argparse.Namespace) -> Any:
    """Build the model on the device, with the same weights every time."""
    sizes = (TINY if args.tiny else QWEN3_8B).config()
    sizes["num_hidden_layers"] = args.layers or sizes["num_hidden_layers"]
    rope = {"rope_type": "default", "rope_theta": 1e6}
    config = transformers.Qwen3Config(**sizes, max_position_embeddings=40960, rope_parameters=rope)
    torch.manual_seed(0)
    with torch.device(args.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.uniform_(0.75, 1.25)
    return model


def step_seconds(model: Any, prompt: Tensor, args: argparse.Namespace, **options: Any) -> float:
    """Warm up, then return the median over the rounds of the mean time of a step."""
    rounds = []
    for _ in range(1 + args.rounds):
        if CACHE_FIELD in options:
            options[CACHE_FIELD].reset()
        rounds.append(time_generate(model, prompt, args.steps, SKIPPED_STEPS, **options)[1])
    return statistics.median(rounds[1:] or rounds)


def peer_step_seconds(model: Any, prompt: Tensor, args: argparse.Namespace) -> float:
    """The peer keeps one cache of just the length needed, so it neither recaptures nor reads spare slots."""
    from torch._dynamo.utils import counters

    length = prompt.shape[1] + SKIPPED_STEPS + args.steps
    cache = transformers.StaticCache(config=model.config, max_cache_len=-(-length // 16) * 16)
    compiling = transformers.CompileConfig(fullgraph=True, dynamic=False, mode="reduce-overhead")
    compiling._compile_all_devices = True  # For a dry run on the CPU.
    counters.clear()
    seconds = step_seconds(model, prompt, args, compile_config=compiling, **{CACHE_FIELD: cache})
    graphs, skips = counters["stats"]["unique_graphs"], counters["inductor"]["cudagraph_skips"]
    if graphs == 0 or (skips and prompt.is_cuda):
        raise RuntimeError(
            f"the peer is not a fair one: {graphs} compiled graphs, {skips} without CUDA graphs"
        )
    return seconds


def show_speed(name: str, batch: int, seconds: float, note: str = "") -> None:
    print(f"batch {batch:3}  {name:14} {seconds * 1e3:7.3f} ms/step {batch / seconds:8.1f} tokens/s  {note}")


def decode(args: argparse.Namespace) -> bool:
    print(f"prompts of {args.prompt} tokens, {args.steps} timed steps, median of {args.rounds} rounds")
    model = random_model(args)
    prompts = {batch: random_ids(model, batch, args.prompt) for batch in args.batch}
    ours = {}
    if args.warm_up_only:
        args.rounds = 0
    else:
        fast = accelerate(model if args.no_peer else copy.deepcopy(model))
        for batch, prompt in prompts.items():
            ours[batch] = step_seconds(fast, prompt, args)
            show_speed("Tenon", batch, ours[batch])
            if args.census:
                cache = {CACHE_FIELD: fast(prompt, logits_to_keep=1)[CACHE_FIELD]}
                show_census(partial(fast, prompt[:, :1], **cache), 10, prompt.device)
    if args.no_peer:
        return True

    passed = True
    for batch, prompt in prompts.items():
        start = time.perf_counter()
        theirs = peer_step_seconds(model, prompt, args)
        print(f"batch {batch:3}  compiled and ran the peer in {time.perf_counter() - start:.0f} s")
        if batch in ours:
            ratio = theirs / ours[batch]
            passed &= ratio >= LEAST_SPEED_UP
            note = f"Tenon is {ratio:.2f}x (at least {LEAST_SPEED_UP}): {verdict(ratio >= LEAST_SPEED_UP)}"
            show_speed("torch.compile", batch, theirs, note)
    return passed


def compare(model: Any, inputs: list[Tensor], decoded: int) -> bool:
    """Judge Tenon's error from the fp32 model by stock bf16's: the mean, and the worst token."""
    wide = copy.deepcopy(model).float()
    exact = [forced_logits(wide, ids) for ids in inputs]
    del wide
    stock = [forced_logits(model, ids, decoded) for ids in inputs]
    accelerate(model)
    passed = True
    for ids, truth, theirs in zip(inputs, exact, stock, strict=True):
        ours = forced_logits(model, ids, decoded)
        for phase, columns in (("prefill", slice(-decoded)), ("decode", slice(-decoded, None))):
            sides = (logits[:, columns].float() for logits in (truth, ours, theirs))
            passed &= judge_logits(f"batch {len(ids):3} {phase:8}", *sides)
    return passed


def logits(args: argparse.Namespace) -> bool:
    model = random_model(args)
    return compare(model, [random_ids(model, batch, 72) for batch in args.batch], decoded=16)


def real(args: argparse.Namespace) -> bool:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(args.folder, dtype=torch.bfloat16)
    ids = torch.tensor(json.loads((args.folder / "ids.json").read_text()), device=args.device)
    print(f"{model.config.num_hidden_layers} layers of {SMOLLM2}, {len(ids)} tokens of text")
    return compare(model.to(args.device), [ids.view(1, -1), ids.view(8, -1)], decoded=64)


def make_slice(args: argparse.Namespace) -> bool:
    """Keep three layers, and the embedding rows of just the tokens in the text."""
    ids = text_for(SMOLLM2, 2000)[0]
    used, renumbered = ids.unique(return_inverse=True)
    whole = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.bfloat16)
    config = copy.deepcopy(whole.config)
    config.num_hidden_layers, config.vocab_size = 3, len(used)
    config.bos_token_id = config.eos_token_id = config.pad_token_id = None
    part = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    weights = {name: whole.state_dict()[name] for name in part.state_dict()}
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        weights[name] = weights[name][used]
    part.load_state_dict(weights)
    part.save_pretrained(args.folder)
    (args.folder / "ids.json").write_text(json.dumps(renumbered.tolist()))
    size = sum(file.stat().st_size for file in args.folder.iterdir())
    print(f"wrote {size / 2**20:.1f} MiB to {args.folder}")
    return True


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parts = parser.add_subparsers(required=True)
    for part in (decode, logits, real, make_slice):
        options = parts.add_parser(part.__name__.replace("_", "-"))
        options.set_defaults(part=part, device="cpu")
        if part is not make_slice:
            options.add_argument("--device", default="cuda", help="cpu makes a dry run")
        if part in (real, make_slice):
            options.add_argument("folder", type=Path)
            continue
        options.add_argument("--batch", type=int, nargs="+", default=[1, 32])
        options.add_argument("--layers", type=int, help="fewer layers, for a quick look")
        options.add_argument("--tiny", action="store_true", help="tiny dimensions, for a dry run")
        if part is decode:
            options.add_argument("--prompt", type=int, default=128, help="tokens in each prompt")
            options.add_argument("--steps", type=int, default=124, help="timed steps in each round")
            options.add_argument("--rounds", type=int, default=3)
            options.add_argument("--census", action="store_true", help="also show Tenon's time by kernel")
            only = options.add_mutually_exclusive_group()
            only.add_argument("--no-peer", action="store_true", help="time Tenon alone")
            only.add_argument("--warm-up-only", action="store_true", help="only compile the peer")
    return parser.parse_args()


def main() -> int:
    args = parse_arguments()
    begin(card(args.device))
    with torch.no_grad():
        return 0 if args.part(args) else 1


if __name__ == "__main__":
    sys.exit(main())
