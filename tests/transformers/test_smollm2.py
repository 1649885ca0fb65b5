"""SmolLM2's real weights on real text."""

import pytest
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM

from tenon._accuracy.divergence import kl_divergence
from tenon._testing.simulate import simulate
from tenon._testing.text import forced_logits, text_for
from tenon.cli import main
from tenon.transformers import accelerate, load


class FastPrefill(TorchFunctionMode):
    """PyTorch's bf16 products sum in fp32 too, but on a CPU with only AVX2 they are many times slower."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        is_product = function in (functional.linear, functional.scaled_dot_product_attention)
        if not (is_product and args[0].is_cpu and args[0].shape[-2] > 1):
            return function(*args, **kwargs or {})
        return function(*(x if x is None else x.float() for x in args), **kwargs or {}).to(args[0].dtype)


def test_divergence_from_fp32_is_no_worse_than_stock_bf16s(smollm2, device):
    def stock_in(dtype):
        return AutoModelForCausalLM.from_pretrained(smollm2, dtype=dtype).to(device)

    ids, decoded = text_for(smollm2, 2000).to(device), 64
    exact = forced_logits(stock_in(torch.float32), ids)
    with FastPrefill():
        stock = kl_divergence(exact, forced_logits(stock_in(torch.bfloat16), ids, decoded))
    ours = kl_divergence(exact, forced_logits(accelerate(stock_in(torch.bfloat16)), ids, decoded))
    assert ours.mean() <= 1.5 * stock.mean()
    assert ours[:, -decoded:].mean() <= 1.5 * stock[:, -decoded:].mean()


def test_int4s_perplexity_is_that_of_its_simulation_in_fp32(smollm2, device):
    ids, stock = (
        text_for(smollm2, 256).to(device),
        AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.bfloat16),
    )
    models = load(smollm2, device=device, quantize="int4"), simulate(stock.to(device), "int4").float()
    ours, simulated = (float(model(ids, labels=ids, use_cache=False).loss.exp()) for model in models)
    assert ours == pytest.approx(simulated, rel=0.01)


@pytest.mark.parametrize(
    "options", [[], ["--quantize", "int4", "--max-new-tokens", "16"]], ids=["bf16", "int4"]
)
def test_the_command_answers_a_question(smollm2, capsys, options):
    assert main(["generate", "--model", smollm2, *options, "What is the capital of France?"]) == 0
    answer = capsys.readouterr().out
    assert "Paris" in answer
    assert "<|im_" not in answer
