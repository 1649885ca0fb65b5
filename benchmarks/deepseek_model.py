"""A few layers of DeepSeek-V3, with its attention at full size: Tenon beside stock transformers.

  logits   error from an fp32 run, beside stock bf16's, for a 16-bit and an fp8 cache
  decode   speed of `generate` after a long prompt, beside stock's eager loop, and a census of the steps

With no part named, both run. The weights are seeded; the MLP, experts and vocabulary are small. The exit
status is 1 if a check is missed. `--device cpu --tiny` is a dry run.
"""

import argparse
import copy
import sys
import time
from typing import Any

import torch
import transformers
from measure import begin, card, judge_logits, random_ids, show_census, time_generate, token_errors, verdict
from torch import Tensor, nn

from tenon._testing.models import DEEPSEEK_V3
from tenon._testing.pinning import Pinned, near_tie, recorded_choices
from tenon._testing.simulate import RoundedCache
from tenon.transformers import accelerate
from tenon.transformers._forward import CACHE_FIELD
from tenon.transformers._mla import census_note

FULL = DEEPSEEK_V3._replace(
    inner=256,
    moe=DEEPSEEK_V3.moe._replace(experts=16, top_k=4, inner=128, groups=4, kept_groups=2),
    vocabulary=1024,
).config()
TINY = FULL | {
    "hidden_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 40.0,
    "original_max_position_embeddings": 4096,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
CACHES: dict[str, Any] = {"16-bit": None, "fp8": "fp8"}
SKIPPED_STEPS = 2  # Untimed, for the capture of a graph
PREFILL_CHUNK = 2048  # Bounds stock's memory, and takes Tenon through its chunks of context
CENSUS_STEPS = 5


def random_model(args: argparse.Namespace) -> Any:
    """Build the model on the device, with weights that keep each layer's output near unit size."""
    sizes = (TINY if args.tiny else FULL) | {"num_hidden_layers": args.layers, "first_k_dense_replace": 1}
    config = transformers.DeepseekV3Config(
        **sizes, max_position_embeddings=163840, rope_parameters=dict(YARN)
    )
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, experts_implementation="eager"
        )
    model.to_empty(device=args.device).eval().requires_grad_(False)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(args.device)
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        bound = (3 / tensor.shape[-1]) ** 0.5 if tensor.dim() > 1 else 0.1
        mean = float("norm" in name)
        tensor.copy_(torch.empty_like(tensor, dtype=torch.bfloat16).uniform_(mean - bound, mean + bound))
    return model


def twin(model: Any) -> Any:
    """Return a copy with parameters of its own that start on the same memory."""
    return copy.deepcopy(model, {id(p): nn.Parameter(p.detach(), False) for p in model.parameters()})


def stepwise(model: Any, ids: Tensor, steps: list[int], cache: Any) -> Tensor:
    logits = [model(part, **{CACHE_FIELD: cache}).logits for part in ids.split(steps, 1)]
    return torch.cat(logits, 1).float()


def logits(model: Any, args: argparse.Namespace) -> bool:
    """Judge Tenon's error from the fp32 model by stock bf16's: the mean, and the worst token."""
    prompt, decoded = args.prompt, args.decoded
    steps = [prompt, prompt] + [1] * decoded
    phases = {"prefill": slice(prompt), "continued": slice(prompt, -decoded), "decode": slice(-decoded, None)}
    ids, experts = random_ids(model, 2, sum(steps)), model.config.n_routed_experts
    print(f"2 rows: a prefill of {prompt}, another on its cache, {decoded} decode steps; Tenon's experts")
    wide, passed = twin(model).float(), True
    for name, kv_cache in CACHES.items():
        fast = accelerate(twin(model), kv_cache=kv_cache)
        with recorded_choices() as choices:
            ours = stepwise(fast, ids, steps, transformers.DynamicCache())
        again = stepwise(fast, ids, steps, transformers.DynamicCache())  # On a GPU, with graphs this time
        with Pinned(choices, experts) as pinned:
            exact = stepwise(wide, ids, steps, transformers.DynamicCache())
        with Pinned(choices, experts) as pinned_stock:
            stock = stepwise(model, ids, steps, RoundedCache() if kv_cache else transformers.DynamicCache())
        print(f"{name} cache{', beside stock with its cache rounded to fp8' if kv_cache else ''}")
        for phase, columns in phases.items():
            passed &= judge_logits(f"  {phase:9}", *(x[:, columns] for x in (exact, ours, stock)))
        regrets, gap = torch.cat(pinned.regrets), near_tie(pinned, pinned_stock)
        tied = float(regrets.max()) <= gap
        print(
            f"  {int((regrets > 0).sum())} of {len(regrets)} routings differ from fp32's, by at most "
            f"{float(regrets.max()):.4f} in score; stock's rounding can close {gap:.4f}: {verdict(tied)}"
        )
        # A graph's wider table may split the keys another way. The median allows for an expert that flips.
        drift = float(token_errors(again, ours)[:, -decoded:].median())
        repeats = drift <= float(token_errors(stock[:, -decoded:], exact[:, -decoded:]).mean())
        how = "by CUDA graph" if ids.is_cuda else "a second time"
        print(f"  decode {how} differs by a median of {drift:.2e}, within stock's error: {verdict(repeats)}")
        passed &= tied and repeats
    return passed


def step_seconds(model: Any, prompt: Tensor, steps: int) -> float:
    return time_generate(model, prompt, steps, SKIPPED_STEPS, prefill_chunk_size=PREFILL_CHUNK)[1]


def judge_census(model: Any, prompt: Tensor) -> bool:
    """Show the kernels of some decode steps. Q-prep and the cache write must be one launch a layer."""
    cache = transformers.DynamicCache()
    for part in prompt.split(PREFILL_CHUNK, 1):
        model(part, logits_to_keep=1, **{CACHE_FIELD: cache})
    census = show_census(lambda: model(prompt[:, :1], **{CACHE_FIELD: cache}), CENSUS_STEPS, prompt.device)
    print(census_note(model))
    tenon_calls = {name: calls for name, (calls, _) in census.items() if not name.startswith("PyTorch")}
    launches = {name: n for name, n in tenon_calls.items() if "mla_prepare" in name or "rope" in name}
    each = sum(launches.values()) / (CENSUS_STEPS * model.config.num_hidden_layers)
    print(f"Q-prep and cache write ({', '.join(launches)}): {each:g} launch a layer: {verdict(each == 1)}")
    return each == 1


def decode(model: Any, args: argparse.Namespace) -> bool:
    print(f"decode after {args.context} tokens, mean of {args.steps} steps of `generate`")
    fast = {name: accelerate(twin(model), kv_cache=kv_cache) for name, kv_cache in CACHES.items()}
    for batch in args.batch:
        prompt = random_ids(model, batch, args.context)
        times = {"stock, eager, 16-bit cache": (stock := step_seconds(model, prompt, args.steps))}
        times |= {
            f"Tenon, {name} cache": step_seconds(each, prompt, args.steps) for name, each in fast.items()
        }
        for name, seconds in times.items():
            speed = f"{seconds * 1e3:8.3f} ms/step {batch / seconds:8.1f} tokens/s {stock / seconds:6.2f}x"
            print(f"batch {batch:3}  {name:27} {speed}")
    prompt = random_ids(model, args.batch[0], args.context)
    passed = True
    for name, each in fast.items():
        print(f"batch {len(prompt)}, {name} cache, ", end="")
        passed &= judge_census(each, prompt)
    return passed


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", nargs="?", choices=("logits", "decode"))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tiny", action="store_true", help="tiny dimensions, for a dry run")
    parser.add_argument("--layers", type=int, default=3, choices=range(2, 5), help="the first is dense")
    parser.add_argument("--prompt", type=int, default=80, help="logits: tokens in each of two prefills")
    parser.add_argument("--decoded", type=int, default=16, help="logits: decode steps")
    parser.add_argument("--context", type=int, default=8192, help="decode: tokens in each prompt")
    parser.add_argument("--steps", type=int, default=32, help="decode: timed steps")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 4], help="decode: batch sizes")
    args = parser.parse_args()
    if min(args.prompt, args.decoded, args.context, args.steps, *args.batch) < 1:
        parser.error("expected positive counts")
    return args


def main() -> int:
    args, start = parse_arguments(), time.perf_counter()
    torch.backends.cuda.enable_cudnn_sdp(False)  # It would plan stock's attention anew for each length.
    begin(f"{card(args.device)}, {args.layers} layers")
    with torch.no_grad():
        model = random_model(args)
        passed = [part(model, args) for part in (logits, decode) if args.part in (None, part.__name__)]
    print(f"took {time.perf_counter() - start:.0f} s")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
