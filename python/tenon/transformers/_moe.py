"""A mixture-of-experts layer: its router, its routed experts and its shared ones."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.models.deepseek_v2.modeling_deepseek_v2 import DeepseekV2TopkRouter
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter
from transformers.models.llama4.modeling_llama4 import Llama4Router, Llama4TextExperts, Llama4TextMoe

import tenon
from tenon._limits import BLOCK
from tenon.ops.moe import MoeScheme
from tenon.transformers._blocks import GatedMlp, activation_of
from tenon.transformers._gemm import Input
from tenon.transformers._quantized import Group, PackedLinear, QuantizedExperts
from tenon.transformers._step import Step
from tenon.transformers._weights import fuse, transpose

_SCHEMES: dict[Group, MoeScheme] = {"tensor": "tensor", "token": "token", BLOCK: "block"}


def router_of(module: Any) -> Any:
    """Return the router of a mixture-of-experts module."""
    return module.router if isinstance(module, Llama4TextMoe) else module.gate


def routing_rule(router: Any) -> dict[str, Any]:
    """Return the options with which `tenon.route` chooses and weighs as this router does."""
    if isinstance(router, Llama4Router):
        return {"scoring": "sigmoid"}
    if not isinstance(router, DeepseekV2TopkRouter | DeepseekV3TopkRouter):
        return {"renormalize": getattr(router, "norm_topk_prob", True)}  # Mixtral always does.
    rule: dict[str, Any] = {"scale": router.routed_scaling_factor}
    if isinstance(router, DeepseekV3TopkRouter):
        bias = router.e_score_correction_bias.detach()
        rule |= {"scoring": "sigmoid", "bias": bias, "renormalize": bool(router.norm_topk_prob)}
    elif router.topk_method == "greedy":
        return rule
    return rule | {"groups": router.num_group, "kept_groups": router.topk_group}


def expert_matrices(experts: Any) -> tuple[Tensor, Tensor]:
    """Return views [E, 2I, D] and [E, D, I] of 16-bit experts. Llama-4 stores them transposed."""
    gate_up, down = experts.gate_up_proj.detach(), experts.down_proj.detach()
    return (gate_up.mT, down.mT) if isinstance(experts, Llama4TextExperts) else (gate_up, down)


class _Router:
    """Maps x [T, hidden] to the weights and ids [T, k] of each token's experts, by fp32 logits."""

    def __init__(self, module: Any) -> None:
        self._weight = fuse([module.weight])
        self._top_k, self._rule = module.top_k, routing_rule(module)

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits = x.new_empty((len(x), len(self._weight)), dtype=torch.float32)
        if self._weight.dtype == torch.float32:  # As newer versions of transformers keep DeepSeek's
            torch.mm(x.float(), self._weight.T, out=logits)
        else:
            tenon.linear(x, self._weight, out=logits)
        return tenon.route(logits, self._top_k, **self._rule)


def _routed_experts(experts: Any) -> Callable[..., Tensor]:
    """Return the operator for these experts, with their weights."""
    if not isinstance(experts, QuantizedExperts):
        w1, w2 = (
            tenon.Experts(transpose(weight) if isinstance(experts, Llama4TextExperts) else fuse([weight]))
            for weight in (experts.gate_up_proj, experts.down_proj)
        )
        return functools.partial(tenon.moe, w1=w1, w2=w2)
    gate_up: Any = experts.gate_up
    down: Any = experts.down
    gate_up.suit_device()
    down.suit_device()
    if isinstance(gate_up, PackedLinear):
        return functools.partial(tenon.packed_moe, w1=gate_up.packed(), w2=down.packed())
    return functools.partial(
        tenon.moe,
        w1=tenon.Experts(*gate_up.quantized()),
        w2=tenon.Experts(*down.quantized()),
        scheme=_SCHEMES[gate_up.input_group],
        x_scale=gate_up.static_scale(),
        h_scale=down.static_scale(),
    )


class Moe:
    """The weighted sum of each token's experts, plus the shared experts."""

    def __init__(self, module: Any, like: Tensor) -> None:
        self.scheme: tenon.Scheme | None = None  # The router reads x in 16 bits.
        self._router = _Router(router_of(module))
        shared = getattr(module, "shared_experts", getattr(module, "shared_expert", None))
        self._shared = GatedMlp(shared, like) if shared and shared.down_proj.in_features else None

        experts, weight_first = module.experts, isinstance(module, Llama4TextMoe)
        self._options: dict[str, Any] = {"activation": activation_of(experts), "weight_first": weight_first}
        self._experts = _routed_experts(experts)

    def __call__(self, x: Input, step: Step) -> Tensor:
        assert isinstance(x, Tensor)
        out = step.scratch("routed", x.shape[1])
        self._experts(x, *self._router(x), out=out, **self._options)
        return out if self._shared is None else out.add_(self._shared(x, step))
