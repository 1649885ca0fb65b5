"""Gives a layer's shared expert to the launches of its routed ones, where it is just like one of them.

vLLM would run it as an MLP of its own, on a second stream, and add the two results in a further launch. Its
weights stay in its layers, so loading and reloading do not change.
"""

import functools
from typing import Any

import torch
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

import tenon
from tenon._limits import MAX_EXPERTS
from tenon.vllm._support import Site, kernel_of

# They compute down(silu(gate) * up) and nothing else.
_PLAIN_MLPS = ("DeepseekV2MLP", "Glm4MoeMLP")
_KERNELS = {"none": "TenonLinearMethod", "block": "TenonBlockFp8Kernel"}  # By the experts' scheme


def can_join(runner: MoERunner, site: Site) -> bool:
    if type(runner) is not MoERunner or runner.shared_experts is None:
        return False
    mlp, experts, moe = runner.shared_experts._layer, runner.routed_experts, runner.moe_config
    method = experts.quant_method
    if type(mlp).__name__ not in _PLAIN_MLPS or type(method).__name__ != "PlainMoeMethod":
        return False
    alone = moe.dp_size == moe.pcp_size == moe.ep_size == 1 and not moe.is_sequence_parallel
    same_maths = (
        type(mlp.act_fn) is SiluAndMul
        and method.activation == {"activation": "silu", "limit": 0.0}
        and not (experts.apply_router_weight_on_input or moe.has_bias or mlp.down_proj.reduce_results)
        and runner.routed_input_transform is None
        and runner.routed_output_transform is None
        # In fp16 vLLM divides the shared expert by the factor instead, and the model makes up for that.
        and (runner.routed_scaling_factor == 1 or experts.params_dtype != torch.float16)
    )
    alike = all(
        type(kernel_of(layer) or layer.quant_method).__name__ == _KERNELS.get(method.stored.scheme)
        and layer.weight.shape == routed.shape[1:]
        and layer.tp_size == moe.tp_size
        and layer.bias is None
        for layer, routed in ((mlp.gate_up_proj, experts.w13_weight), (mlp.down_proj, experts.w2_weight))
    )
    owners = sum(each is mlp for _, each in site.model.named_modules(remove_duplicate=False))
    return alone and same_maths and alike and owners > 1 and moe.num_experts < MAX_EXPERTS


def join(runner: MoERunner) -> float:
    """Return the factor of the routed experts' sum, which must now go into their weights."""
    mlp, factor = runner.shared_experts._layer, runner.routed_scaling_factor
    runner.routed_experts.quant_method.shared_expert = functools.partial(_operands, mlp)
    runner._shared_experts, runner.routed_scaling_factor = None, 1.0
    runner._forward_entry = runner._select_forward()
    return float(factor)


def _operands(mlp: Any) -> dict[str, tenon.Experts]:
    return {"shared_w1": _as_expert(mlp.gate_up_proj), "shared_w2": _as_expert(mlp.down_proj)}


def _as_expert(layer: Any) -> tenon.Experts:
    kernel = kernel_of(layer)
    if kernel is None:
        return tenon.Experts(layer.weight[None])
    codes, scales = kernel.weight(layer)
    return tenon.Experts(codes[None], scales[None])
