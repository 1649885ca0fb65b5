"""Small seeded models, and the judgement of an accelerated one against stock transformers."""

import copy

import tokenizers
import torch
import transformers

from tenon.transformers import accelerate
from tenon.transformers._quantized import BLOCK, QuantizedLinear

VOCAB = 101
LAYERS = 2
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


def build(kind="llama", device="cpu", dtype=torch.bfloat16, seed=0, **settings):
    """Return a stock model in which every weight matters: no norm or bias is neutral."""
    if kind == "qwen3":
        settings = {"head_dim": 32, **settings}
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy({**_SIZES, **settings}))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.dim() == 2:
            parameter.data.copy_(noise * parameter.shape[1] ** -0.5)
        else:
            parameter.data.copy_(noise * 0.3 + ("norm" in name))
    return model.to(device)


def save_tokenizer(folder, chat_template=None):
    """Token n is the word wn."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(VOCAB)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=chat_template)
    tokenizer.save_pretrained(folder)


def tokens(batch, length, device):
    return torch.randint(VOCAB, (batch, length)).to(device)


def padding_mask(lengths, device, side="left"):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return (mask.flip(1) if side == "left" else mask).to(device)


def positions_of(mask):
    return (mask.cumsum(1) - 1).clamp(min=0)


def stepwise(model, ids, chunks, mask=None):
    """Return the logits of `ids`, fed in chunks of these lengths through one cache."""
    cache, start, logits = transformers.DynamicCache(config=model.config), 0, []
    for length in chunks:
        end = start + length
        padding = {}
        if mask is not None:
            padding = {"attention_mask": mask[:, :end], "position_ids": positions_of(mask)[:, start:end]}
        logits.append(model(ids[:, start:end], past_key_values=cache, **padding).logits)
        start = end
    assert cache.get_seq_length() == ids.shape[1]
    return torch.cat(logits, 1)


def logits_of(model):
    return stepwise(model, torch.arange(8, device=model.device)[None], [6, 1, 1])


def quantized_layers(model):
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, QuantizedLinear)}


def dequantized(layer):
    scales = layer.scales
    if layer.input_group == BLOCK:
        scales = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
    return layer.codes.view(layer.code_type).float() * scales[: layer.out_features, : layer.in_features]


def assert_as_close_to_simulation(run, ours, simulated, unquantized):
    """The rows of `run(ours)` must be about as near to the simulation in fp32 as those of the 16-bit one are.

    A small error can move a code by a whole step, so no two of them agree closely. But `ours` must also be
    nearer than the unquantised model is.
    """
    exact = run(copy.deepcopy(simulated).float())
    error, allowed, unrelated = (
        (run(model).float() - exact).norm(dim=-1) / exact.norm(dim=-1)
        for model in (ours, simulated, unquantized)
    )
    assert error.mean() <= 1.5 * allowed.mean()
    assert error.max() <= 2 * allowed.max()
    assert error.mean() < unrelated.mean()


def assert_as_close(ours, stock, exact):
    """Each row of `ours` must be about as near to `exact` as the rows of 16-bit transformers are."""
    assert (ours.shape, ours.device) == (stock.shape, stock.device)
    error, allowed = ((x.float() - exact).norm(dim=-1) / exact.norm(dim=-1) for x in (ours, stock))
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
