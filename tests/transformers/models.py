"""Small seeded models, and the judgement of an accelerated one against stock transformers."""

import collections
import copy
import itertools

import tokenizers
import torch
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from tenon import reference
from tenon._testing.pinning import Pinned, near_tie, recorded_choices
from tenon.transformers import _forward, accelerate
from tenon.transformers._forward import CACHE_FIELD
from tenon.transformers._quantized import CodedLinear, PackedLinear

VOCAB = 101
LAYERS = 2
EXPERTS = 8
_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 88,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
_DEEPSEEK = {
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": EXPERTS,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
}
SPARSE = {
    "mixtral": {"num_local_experts": EXPERTS, "intermediate_size": 96},
    "qwen3_moe": {
        "num_experts": EXPERTS,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "head_dim": 32,
    },
    "deepseek_v2": _DEEPSEEK,
    "deepseek_v3": _DEEPSEEK,
    "llama4_text": {
        "num_local_experts": EXPERTS,
        "intermediate_size": 32,
        "intermediate_size_mlp": 88,
        "head_dim": 16,
        "no_rope_layer_interval": 2,
        "attention_chunk_size": 64,
    },
}


def build(kind="llama", device="cpu", dtype=torch.bfloat16, seed=0, **settings):
    """Return a stock model in which every weight matters: no norm or bias is neutral."""
    if kind == "qwen3":
        settings = {"head_dim": 32, **settings}
    settings = copy.deepcopy({**_SIZES, **SPARSE.get(kind, {}), **settings})
    # Not by AutoConfig, in which vLLM replaces some of transformers' classes.
    config = getattr(transformers, CONFIG_MAPPING_NAMES[kind])(**settings)
    options = {"experts_implementation": "eager"} if kind in SPARSE else {}  # It takes any size and type.
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, **options).eval()
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.dim() > 1:
            inputs = parameter.shape[1 if kind == "llama4_text" else -1]
            parameter.data.copy_((noise * inputs**-0.5).to(dtype))
        else:
            parameter.data.copy_(noise * 0.3 + ("norm" in name))
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.data = torch.randn(buffer.shape, generator=generator) * 0.1
    return model.to(device)


def save_tokenizer(folder, chat_template=None):
    """Token n is the word wn."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(VOCAB)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=chat_template)
    tokenizer.save_pretrained(folder)


def answer_of(model, prompt, count):
    """The words of the next greedy tokens."""
    ids = model.generate(torch.tensor([prompt], device=model.device), max_new_tokens=count)
    return [f"w{n}" for n in ids[0, len(prompt) :].tolist()]


def tokens(batch, length, device):
    return torch.randint(VOCAB, (batch, length)).to(device)


def padding_mask(lengths, device, side="left"):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return (mask.flip(1) if side == "left" else mask).to(device)


def positions_of(mask):
    return (mask.cumsum(1) - 1).clamp(min=0)


def stepwise(model, ids, chunks, mask=None, cache=None):
    """Return the logits of `ids`, fed in chunks of these lengths through one cache."""
    cache = transformers.DynamicCache(config=model.config) if cache is None else cache
    start, logits = 0, []
    for length in chunks:
        end = start + length
        padding = {}
        if mask is not None:
            padding = {"attention_mask": mask[:, :end], "position_ids": positions_of(mask)[:, start:end]}
        logits.append(model(ids[:, start:end], **{CACHE_FIELD: cache}, **padding).logits)
        start = end
    assert cache.get_seq_length() == ids.shape[1]
    return torch.cat(logits, 1)


def logits_of(model):
    return stepwise(model, torch.arange(8, device=model.device)[None], [6, 1, 1])


def pool_of(model):
    return _forward.prepare(model.model).pool


def interrupt(monkeypatch, owner, name, after):
    """Press Ctrl-C just as a function returns, once it has been called `after` times before."""
    function, calls = getattr(owner, name), itertools.count()

    def interrupted(*args, **kwargs):
        result = function(*args, **kwargs)
        if next(calls) == after:
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(owner, name, interrupted)


def calls_by_family(counts):
    """Sum what `count_calls` gives over kernels such as gpu.linear_stream and cpu.linear."""
    calls = collections.Counter()
    for kernel, (count, _) in counts.items():
        calls[kernel.split(".")[1].removeprefix("gated_").split("_")[0]] += count
    return calls


def quantized_layers(model):
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, CodedLinear)}


def dequantized(layer):
    if isinstance(layer, PackedLinear):
        return reference.unpack_weight(layer.packed()).float()
    return reference.dequantize(layer.quantized()).float()


def row_errors(rows, exact):
    return (rows.float() - exact).norm(dim=-1) / exact.norm(dim=-1)


def assert_as_close_to_simulation(run, ours, simulated, unquantized):
    """The rows of `run(ours)` must be about as near to the simulation in fp32 as those of the 16-bit one are.

    A small error can move a code by a whole step, so no two of them agree closely. But `ours` must also be
    nearer than the unquantised model is.
    """
    exact = run(copy.deepcopy(simulated).float())
    error, allowed, unrelated = (row_errors(run(model), exact) for model in (ours, simulated, unquantized))
    assert error.mean() <= 1.5 * allowed.mean()
    assert error.max() <= 2 * allowed.max()
    assert error.mean() < unrelated.mean()


def assert_runs_as(ours, simulated, stock, chunks):
    """The same, for the logits of random tokens that are fed in these chunks."""
    ids, stock = tokens(3, sum(chunks), ours.device), stock.to(ours.device)
    assert_as_close_to_simulation(lambda model: stepwise(model, ids, chunks), ours, simulated, stock)


def assert_as_close(ours, stock, exact):
    """Each row of `ours` must be about as near to `exact` as the rows of 16-bit transformers are."""
    assert (ours.shape, ours.device) == (stock.shape, stock.device)
    error, allowed = row_errors(ours, exact), row_errors(stock, exact)
    assert allowed.max() < 0.1, "the model is too chaotic to judge by"
    assert error.mean() <= 1.5 * allowed.mean()
    assert error.max() <= 2 * allowed.max()


class Trio:
    """One model three times: accelerated, stock, and stock in fp32."""

    def __init__(self, *args, **settings):
        self.stock = build(*args, **settings)
        self.exact = copy.deepcopy(self.stock).float()
        self.ours = accelerate(copy.deepcopy(self.stock))

    def check(self, run):
        """Judge the rows that `run(model)` returns."""
        assert_as_close(run(self.ours), run(self.stock), run(self.exact))

    def check_last_logits(self, logits, sequences):
        """Judge logits[i] as those of the last tokens of sequences[i], which stock runs alone."""

        def run(model):
            pairs = zip(sequences, logits, strict=True)
            return torch.cat([model(ids[None]).logits[0, -len(rows) :] for ids, rows in pairs])

        assert_as_close(torch.cat(list(logits)), run(self.stock), run(self.exact))


class SameExperts:
    """Runs `ids` in chunks through an accelerated model; calling it runs another with the same experts.

    Both give the logits of the real tokens. `pins` has the `Pinned` of each model that was run.
    """

    def __init__(self, ours, ids, chunks, mask=None):
        self._ours, self._inputs = ours, (ids, chunks, mask)
        self._real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.bool()
        with recorded_choices() as choices:
            self.logits = stepwise(ours, *self._inputs)[self._real]
        layers = len(choices) // len(chunks)
        rows = [part.flatten() for part in self._real.split(chunks, 1) for _ in range(layers)]
        self._choices, self.pins = [], {}
        for real, chosen in zip(rows, choices, strict=True):
            spread = chosen.new_full((len(real), chosen.shape[1]), -1)
            # A prefill drops the padding.
            spread[real] = chosen[real] if len(chosen) == len(real) else chosen
            self._choices.append(spread)

    def __call__(self, model, cache=None):
        if model is self._ours:
            return self.logits
        with Pinned(self._choices, EXPERTS) as pinned:
            logits = stepwise(model, *self._inputs, cache)[self._real]
        assert len(pinned.regrets) == len(self._choices)
        self.pins[model] = pinned
        return logits


def assert_matches_stock(trio, ids, chunks, mask=None):
    """Judge the logits with the experts pinned, and the choice of experts by itself."""
    run = SameExperts(trio.ours, ids, chunks, mask)
    assert_as_close(run(trio.ours), run(trio.stock), run(trio.exact))
    exact, stock = run.pins[trio.exact], run.pins[trio.stock]
    regrets = torch.cat(exact.regrets)
    assert regrets.max() <= near_tie(exact, stock), "an expert differs from fp32's, and not at a near-tie"
    assert (regrets > 0).float().mean() < 0.1
