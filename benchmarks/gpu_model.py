"""A model with Qwen3-8B's dimensions on a GPU: Tenon beside stock transformers.

  decode              speed of `generate`, against a static cache under torch.compile with CUDA graphs
  logits              error from an fp32 run, beside stock bf16's, with seeded random weights
  real FOLDER         the same for the first layers of SmolLM2, on real text
  make-slice FOLDER   write the small folder that `real` reads; needs the Hugging Face Hub but no GPU

Runs the first two unless a part is named, and exits with 1 if a target is missed. Compiling the peer takes
minutes. `--device cpu --tiny` is a dry run.
"""

import copy
import gc
import json
from typing import Any

import torch
import transformers
from measure import Args, Verdicts, judge_logits, judge_ratio, main, median_rates, random_ids, time_generate
from torch import Tensor
from torch._dynamo.utils import counters

from tenon._testing.models import QWEN3_8B, Heads, Model
from tenon._testing.text import SMOLLM2, forced_logits, text_for
from tenon.transformers import accelerate
from tenon.transformers._forward import CACHE_FIELD

TINY = Model("tiny", 128, Heads(4, 2, 32, 32), 256, layers=2, vocabulary=512)
SKIPPED_STEPS = 4  # Untimed at the start of every run, in case either side captures a graph there.


def random_model(args: Args) -> Any:
    """Build the model on the device, with the same weights every time."""
    sizes = (TINY if args.tiny else QWEN3_8B).config()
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


def decode_rate(model: Any, prompt: Tensor, args: Args, **options: Any) -> float:
    def run() -> tuple[float, float]:
        if CACHE_FIELD in options:
            options[CACHE_FIELD].reset()
        return time_generate(model, prompt, args.steps, SKIPPED_STEPS, **options)

    _, [rate] = median_rates([run], prompt, args.rounds)
    return float(rate)


def peer_decode_rate(model: Any, prompt: Tensor, args: Args) -> float:
    """The peer keeps one cache of just the length needed, so it neither recaptures nor reads spare slots."""
    length = prompt.shape[1] + SKIPPED_STEPS + args.steps
    cache = transformers.StaticCache(config=model.config, max_cache_len=-(-length // 16) * 16)
    compiling = transformers.CompileConfig(fullgraph=True, dynamic=False, mode="reduce-overhead")
    compiling._compile_all_devices = True  # For a dry run on the CPU.
    counters.clear()
    rate = decode_rate(model, prompt, args, compile_config=compiling, **{CACHE_FIELD: cache})
    graphs, skips = counters["stats"]["unique_graphs"], counters["inductor"]["cudagraph_skips"]
    if graphs == 0 or (skips and prompt.is_cuda):
        raise RuntimeError(
            f"the peer is not a fair one: {graphs} compiled graphs, {skips} without CUDA graphs"
        )
    return rate


def decode(args: Args) -> Verdicts:
    gc.collect()  # The model of `logits` may be left in a cycle of references.
    model = random_model(args)
    fast, prompts = accelerate(copy.deepcopy(model)), [random_ids(model, n, args.prompt) for n in args.batch]
    for prompt, ours in [(prompt, decode_rate(fast, prompt, args)) for prompt in prompts]:
        batch, theirs = len(prompt), peer_decode_rate(model, prompt, args)
        times = {"torch.compile": 1e3 * batch / theirs, "Tenon": 1e3 * batch / ours}
        yield judge_ratio(f"batch {batch}, ms/step", times, at_least=1.2)


def compare(model: Any, inputs: list[Tensor], decoded: int) -> Verdicts:
    wide = copy.deepcopy(model).float()
    exact = [forced_logits(wide, ids) for ids in inputs]
    del wide
    stock = [forced_logits(model, ids, decoded) for ids in inputs]
    accelerate(model)
    phases = {"prefill": slice(-decoded), "decode": slice(-decoded, None)}
    for ids, truth, theirs in zip(inputs, exact, stock, strict=True):
        yield from judge_logits(phases, truth, forced_logits(model, ids, decoded), theirs)


def logits(args: Args) -> Verdicts:
    model = random_model(args)
    return compare(model, [random_ids(model, batch, 72) for batch in args.batch], decoded=16)


def real(args: Args) -> Verdicts:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(args.folder, dtype=torch.bfloat16)
    ids = torch.tensor(json.loads((args.folder / "ids.json").read_text()), device=args.device)
    print(f"{model.config.num_hidden_layers} layers of {SMOLLM2}, {len(ids)} tokens of text")
    return compare(model.to(args.device), [ids.view(1, -1), ids.view(8, -1)], decoded=64)


def make_slice(args: Args) -> list[bool]:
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
    return []


if __name__ == "__main__":
    sizes = {"batch": [1, 32], "prompt": 128, "steps": 124, "rounds": 3}
    main(__doc__, [logits, decode], [real, make_slice], device="cuda", tiny=False, **sizes)
