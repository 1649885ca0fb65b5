"""Whole decoder layers at decode. `decoder` builds them from `steps`, and `runner` checks and times them."""

from typing import NamedTuple

import torch

from tenon._testing.memory import for_timing
from tenon._testing.models import DEEPSEEK_V3, KIMI_K3, Model
from tenon.bench.layers.decoder import Decoder, DeepSeek, Kimi, Sizes


class Layer(NamedTuple):
    description: str
    decoder: type[Decoder]
    gpu: Sizes
    cpu: Sizes

    def sizes(self, device: torch.device) -> Sizes:
        return self.cpu if device.type == "cpu" else self.gpu

    def draw(self, device: torch.device) -> Decoder:
        with for_timing(device):
            return self.decoder(self.sizes(device))


def _small(model: Model, hidden: int, inner: int) -> Sizes:
    moe = model.moe._replace(experts=32, top_k=4, hidden=hidden, inner=inner)
    return Sizes(4, 256, Model("small", 512, model.heads._replace(query=2, kv=2), moe=moe, q_rank=256))


LAYERS = {
    "layer-deepseek": Layer(
        "one rank of DeepSeek-V3 at TP8, block fp8 with a bf16 cache",
        DeepSeek,
        gpu=Sizes(8, 8192, DEEPSEEK_V3.rank(8)),
        cpu=_small(DEEPSEEK_V3, 512, 128),
    ),
    "layer-kimi": Layer(
        "one rank of Kimi-K3 at TP8, MXFP4 experts and an fp8 cache",
        Kimi,
        gpu=Sizes(8, 8192, KIMI_K3.rank(8)),
        cpu=_small(KIMI_K3, 256, 96),
    ),
}
