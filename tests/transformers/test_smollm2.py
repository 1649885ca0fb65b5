"""SmolLM2's real weights on real text."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tenon._accuracy.divergence import kl_divergence
from tenon._testing.text import forced_logits, real_text_ids
from tenon.cli import main
from tenon.transformers import accelerate


def test_divergence_from_fp32_is_no_worse_than_stock_bf16s(smollm2, device):
    def load(dtype):
        return AutoModelForCausalLM.from_pretrained(smollm2, dtype=dtype).to(device)

    ids, decoded = real_text_ids(AutoTokenizer.from_pretrained(smollm2), 2000).to(device), 64
    exact = forced_logits(load(torch.float32), ids)
    stock = kl_divergence(exact, forced_logits(load(torch.bfloat16), ids, decoded))
    ours = kl_divergence(exact, forced_logits(accelerate(load(torch.bfloat16)), ids, decoded))
    assert ours.mean() <= 1.5 * stock.mean()
    assert ours[:, -decoded:].mean() <= 1.5 * stock[:, -decoded:].mean()


def test_the_command_answers_a_question(smollm2, capsys):
    assert main(["generate", "--model", smollm2, "What is the capital of France?"]) == 0
    answer = capsys.readouterr().out
    assert "Paris" in answer
    assert "<|im_" not in answer
