"""Three layers of DeepSeek-V3, with its attention at full size: Tenon beside stock transformers.

  logits   error from an fp32 run, beside stock bf16's, for a 16-bit and an fp8 cache
  decode   speed of `generate` after a long prompt, beside stock's eager loop, and a census of the steps

With no part named, both run. The weights are seeded; the MLP, experts and vocabulary are small. The exit
status is 1 if a check is missed. `--device cpu --tiny` is a dry run.
"""

import copy
from functools import partial
from typing import Any

import torch
import transformers
from measure import (
    Args,
    Verdicts,
    judge_logits,
    main,
    random_ids,
    show_census,
    time_generate,
    token_errors,
    verdict,
)
from torch import Tensor, nn

from tenon._testing.models import DEEPSEEK_V3
from tenon._testing.pinning import Pinned, near_tie, recorded_choices
from tenon._testing.simulate import RoundedCache
from tenon._testing.text import forced_logits
from tenon.transformers import accelerate
from tenon.transformers._forward import CACHE_FIELD
from tenon.transformers._mla import census_note

FULL = DEEPSEEK_V3._replace(
    inner=256,
    moe=DEEPSEEK_V3.moe._replace(experts=16, top_k=4, inner=128, groups=4, kept_groups=2),
    layers=3,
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
PREFILL, DECODED = 80, 16  # `logits` takes a prefill, another on its cache, and these decode steps.


def random_model(args: Args) -> Any:
    """Build the model on the device, with weights that keep each layer's output near unit size."""
    sizes = (TINY if args.tiny else FULL) | {"first_k_dense_replace": 1, "max_position_embeddings": 163840}
    config = transformers.DeepseekV3Config(**sizes, rope_parameters=dict(YARN))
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


def logits(args: Args) -> Verdicts:
    """The stock models are given the experts that Tenon chose."""
    model = random_model(args)
    ids, experts = random_ids(model, 2, 2 * PREFILL + DECODED), model.config.n_routed_experts
    phases = {
        "prefill": slice(PREFILL),
        "continued": slice(PREFILL, -DECODED),
        "decode": slice(-DECODED, None),
    }
    logits_of = partial(forced_logits, ids=ids, decoded=DECODED, prefills=2)
    wide = twin(model).float()
    for name, kv_cache in CACHES.items():
        fast = accelerate(twin(model), kv_cache=kv_cache)
        with recorded_choices() as choices:
            ours = logits_of(fast).float()
        again = logits_of(fast)  # On a GPU, with graphs this time
        with Pinned(choices, experts) as pinned:
            exact = logits_of(wide)
        with Pinned(choices, experts) as pinned_stock:
            stock = logits_of(model, cache=RoundedCache() if kv_cache else None)
        print(f"{name} cache{', beside stock with its cache rounded to fp8' if kv_cache else ''}")
        yield from judge_logits(phases, exact, ours, stock)
        regrets, gap = torch.cat(pinned.regrets), near_tie(pinned, pinned_stock)
        yield verdict(
            f"{int((regrets > 0).sum())} of {len(regrets)} routings differ from fp32's, by at most "
            f"{float(regrets.max()):.4f} in score; stock's rounding can close {gap:.4f}",
            float(regrets.max()) <= gap,
        )
        # A graph's wider table may split the keys another way. The median allows for an expert that flips.
        drift = float(token_errors(again, ours)[:, -DECODED:].median())
        repeats = drift <= float(token_errors(stock, exact)[:, -DECODED:].mean())
        how = "by CUDA graph" if ids.is_cuda else "a second time"
        yield verdict(f"decode {how} differs by a median of {drift:.2e}, within stock's error", repeats)


def judge_census(title: str, model: Any, prompt: Tensor) -> bool:
    """Show the kernels of some decode steps. Q-prep and the cache write must be one launch a layer."""
    run = partial(model, **{CACHE_FIELD: transformers.DynamicCache()})
    for part in prompt.split(PREFILL_CHUNK, 1):
        run(part, logits_to_keep=1)
    census = show_census(title, partial(run, prompt[:, :1]), CENSUS_STEPS, prompt.device)
    print(census_note(model))
    tenon_calls = {name: calls for name, (calls, _) in census.items() if not name.startswith("PyTorch")}
    launches = {name: n for name, n in tenon_calls.items() if "mla_prepare" in name or "rope" in name}
    each = sum(launches.values()) / (CENSUS_STEPS * model.config.num_hidden_layers)
    return verdict(f"Q-prep and cache write ({', '.join(launches)}): {each:g} launch a layer", each == 1)


def decode(args: Args) -> Verdicts:
    model = random_model(args)
    fast = {f"Tenon, {name} cache": accelerate(twin(model), kv_cache=kind) for name, kind in CACHES.items()}
    for batch in args.batch:
        prompt = random_ids(model, batch, args.context)
        for name, each in ({"stock, eager, 16-bit cache": model} | fast).items():
            _, step = time_generate(each, prompt, args.steps, SKIPPED_STEPS, prefill_chunk_size=PREFILL_CHUNK)
            if each is model:
                stock = step
            print(f"batch {batch:3}  {name:27} {step * 1e3:8.3f} ms/step {stock / step:6.2f}x")
    prompt = random_ids(model, args.batch[0], args.context)
    for name, each in fast.items():
        yield judge_census(f"batch {len(prompt)}, {name}", each, prompt)


if __name__ == "__main__":
    torch.backends.cuda.enable_cudnn_sdp(False)  # It would plan stock's attention anew for each length.
    main(__doc__, [logits, decode], device="cuda", tiny=False, context=8192, steps=32, batch=[1, 4])
