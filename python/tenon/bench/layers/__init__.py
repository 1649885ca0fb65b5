"""Whole decoder layers at decode. `decoder` builds them from `steps`, and `runner` checks and times them."""

from typing import NamedTuple

from tenon.bench import experts
from tenon.bench.layers.decoder import Decoder, DeepSeek, Kimi, Sizes


class Layer(NamedTuple):
    description: str
    decoder: type[Decoder]
    gpu: Sizes
    cpu: Sizes


_SMALL = Sizes(
    batch=4, length=256, hidden=512, q_rank=256, heads=2, moe=experts.Model("small", 32, 4, 512, 128)
)

LAYERS = {
    "layer-deepseek": Layer(
        "one rank of DeepSeek-V3 at TP8, block fp8 with a bf16 cache",
        DeepSeek,
        gpu=Sizes(batch=8, length=8192, hidden=7168, q_rank=1536, heads=16, moe=experts.DEEPSEEK),
        cpu=_SMALL,
    ),
    "layer-kimi": Layer(
        "one rank of Kimi-K3 at TP8, MXFP4 experts and an fp8 cache",
        Kimi,
        gpu=Sizes(batch=8, length=8192, hidden=7168, q_rank=1536, heads=12, moe=experts.KIMI),
        cpu=_SMALL._replace(moe=_SMALL.moe._replace(hidden=256, inner=96)),
    ),
}
