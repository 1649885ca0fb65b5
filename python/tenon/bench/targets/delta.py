"""The gated delta rule of Kimi-K3 (KDA) and Qwen3.5 (GDN), with heads of 128.

A decode has all its steps, from the convolution to the gated norm. A prefill has only its peer's.
"""

import functools
from random import Random
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tenon import reference
from tenon._testing.call import Call
from tenon._testing.delta import delta_call
from tenon._testing.memory import BF16, FP32, Mirror
from tenon._testing.models import KIMI_K3, QWEN3_5_35B, QWEN3_5_397B
from tenon.bench import peers
from tenon.bench.check import TOLERANCE, Check, check_finite, check_noisy_rows
from tenon.bench.draw import into_out, log_uniform
from tenon.bench.target import Cases, Grid, Peer, Ratios, Run, Work
from tenon.reference._delta import log_decay

SIZE = 128
_JUDGED_TOKENS = 200


class Layer(NamedTuple):
    kind: str
    heads: tuple[int, int]
    batch: int = 1
    tokens: int = 1  # Of each sequence

    def __str__(self) -> str:
        return f"{self.kind}, {self.heads[0]}/{self.heads[1]}, {self.batch} x {self.tokens}"

    def work(self) -> Work:
        (key_heads, heads), tokens, kda = self.heads, self.batch * self.tokens, self.kind == "KDA"
        states = self.batch * heads * SIZE**2 * (4 if kda or self.tokens > 1 else 2)
        inputs = 2 * tokens * SIZE * (2 * key_heads + heads * (1 + kda))
        return Work(states + inputs, states + 2 * tokens * heads * SIZE, 6 * tokens * heads * SIZE**2)

    def build(self) -> Call:
        kda = self.kind == "KDA"
        settings: dict[str, Any] = {"gates": "bounded", "norm": "sigmoid"} if kda else {"weights": BF16}
        if self.tokens > 1:
            settings |= {"conv": False, "norm": None, "qkv": False, "slots": False, "ragged": True}
            settings |= {} if kda else {"gates": "head", "l2_norm": False, "sigmoid_beta": False}
        elif not kda:
            settings["state_dtype"] = BF16
        return into_out(delta_call([self.tokens] * self.batch, self.heads, **settings))

    def judge(self, call: Call, thorough: bool) -> Check:
        """Judge the start of the last sequence, on copies of its states."""
        first = (self.batch - 1) * self.tokens
        rows, given = (
            slice(first, first + min(self.tokens, _JUDGED_TOKENS)),
            call.without("out", "cu_seqlens"),
        )
        given |= {name: given[name][rows] for name in "qkvab"}
        if self.tokens > 1:
            given["state"] = given["state"][-1:].clone()
        else:
            given |= {
                "slots": given["slots"][-1:],
                "norm": given["norm"]._replace(gate=given["norm"].gate[rows]),
            }
            given |= Mirror(call["q"].device)({"state": given["state"], "conv": given["conv"]})
        expected = reference.gated_delta_rule(**given).flatten(1)

        def check(out: Tensor, slack: float) -> None:
            check_finite(out)
            check_noisy_rows(
                "out", out.reshape(self.batch * self.tokens, -1)[rows], expected, slack * TOLERANCE
            )

        return check


def _mixed(call: Call) -> Tensor:
    """View the projection [q | k | v] that the three are slices of."""
    q: Tensor = call["q"]
    return q.as_strided((len(q), len(call["conv"].weight)), (len(call["conv"].weight), 1))


def _kda_decode(call: Call) -> Run:
    conv, decay, norm = call["conv"], call["decay"], call["norm"]
    arguments = (
        *(_mixed(call), conv.weight.view(3, -1, 4).mT.contiguous(), None, conv.state.mT),
        *(
            call["a"][None],
            call["b"][None],
            decay.a_log,
            decay.dt_bias.flatten(),
            call["slots"],
            call["state"],
        ),
        *(call["out"][None], decay.lower_bound, norm.gate, norm.weight, norm.eps),
    )
    return functools.partial(peers.vllm_ops().fused_kda_decode, *arguments)


def _gdn_decode(call: Call) -> Run:
    """It is three kernels."""
    triton, mixed = peers.triton_delta_rule(), _mixed(call)
    conv, decay, norm, slots, out = (call[name] for name in ("conv", "decay", "norm", "slots", "out"))
    convolved = torch.empty_like(mixed)

    def run() -> Any:
        triton.convolve(
            mixed, conv.state.mT, conv.weight, None, "silu", conv_state_indices=slots, out=convolved
        )
        triton.decode(
            mixed_qkv=convolved, a=call["a"], b=call["b"], A_log=decay.a_log, dt_bias=decay.dt_bias,
            scale=SIZE**-0.5, initial_state=call["state"], out=out[:, None], ssm_state_indices=slots,
            use_qk_l2norm_in_kernel=True,
        )  # fmt: skip
        return triton.gated_norm(out, norm.weight, None, norm.gate, norm.eps)

    return run


def _flash_kda(call: Call) -> Run:
    flash, decay, state, out = peers.flash_kda(), call["decay"], call["state"], call["out"]
    workspace = out.new_empty(flash.get_workspace_size(*out.shape[:2], len(state)), dtype=torch.uint8)
    inputs, final = [call[name][None] for name in "qkvab"], torch.empty_like(state)

    def run() -> Any:
        flash.fwd(*inputs, SIZE**-0.5, out[None], workspace, *decay, call["cu_seqlens"], state, final)
        return out

    return run


def _gdn_prefill(call: Call) -> Run:
    """Its table of chunks is kept from the first call."""
    inputs = [call[name][None] for name in "qkva"] + [call["b"][None].float()]
    options = {"initial_state": call["state"], "output_final_state": True, "cu_seqlens": call["cu_seqlens"]}
    return lambda: peers.triton_delta_rule().prefill(*inputs, **options)[0]


def _eager(call: Call) -> Run:
    """The recurrence in fp32, for sequences of one length. It leaves the states as they are."""
    given = call.arguments.get
    conv, norm, slots, state = given("conv"), given("norm"), given("slots"), call["state"]

    def run() -> Tensor:
        q, k, v = (call[name].float() for name in "qkv")
        if conv:
            window = torch.cat([conv.state[slots], _mixed(call)[:, None]], 1).float()
            parts = functional.silu((window * conv.weight.T).sum(1)).view(len(q), -1, SIZE)
            q, k, v = parts.split([x.shape[1] for x in (q, k, v)], 1)
        q, k = (
            functional.normalize(x, dim=-1).repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k)
        )
        beta = call["b"].float().sigmoid() if given("sigmoid_beta", True) else call["b"].float()
        s, outs = (state if slots is None else state[slots]).to(FP32), []
        steps = q, k, v, log_decay(call["a"], call["decay"]).float().exp(), beta[..., None]
        for q_t, k_t, v_t, decay, beta_t in zip(
            *(x.unflatten(0, (len(s), -1)).unbind(1) for x in steps), strict=True
        ):
            s = s * decay[:, :, None]
            s = s + (beta_t * (v_t - (s @ k_t[..., None])[..., 0]))[..., None] * k_t[:, :, None]
            outs.append((s @ q_t[..., None])[..., 0] * SIZE**-0.5)
        out = torch.stack(outs, 1).flatten(0, 1)
        if norm:
            gate = functional.silu(norm.gate) if norm.function == "silu" else norm.gate.sigmoid()
            out = functional.rms_norm(out, [SIZE], norm.weight.float(), norm.eps) * gate
        return out.to(BF16)

    return run


def _peer(name: str, kind: str, bind: Any, library: peers.Library) -> Peer:
    return Peer(name, bind, library, compiles=kind == "GDN", takes=lambda shape: shape.kind == kind)


_LAYERS = [
    Layer(kind, (model.delta.key, model.delta.value))
    for kind, model in (("KDA", KIMI_K3.rank(8)), ("GDN", QWEN3_5_397B.rank(8)), ("GDN", QWEN3_5_35B))
]
_CPU_LAYERS = [Layer("KDA", (2, 2)), Layer("GDN", (1, 2))]
_EAGER = [Peer("PyTorch eager", _eager)]


def _decodes(layers: list[Layer], batches: list[int], rivals: list[Peer]) -> Cases:
    def draw_shape(random: Random) -> Layer:
        return random.choice(layers)._replace(batch=log_uniform(random, 1, max(batches)))

    return Cases([layer._replace(batch=batch) for layer in layers for batch in batches], draw_shape, rivals)


def _prefills(layers: list[Layer], tokens: int, batches: list[int], rivals: list[Peer]) -> Cases:
    def shape(layer: Layer, batch: int) -> Layer:
        return layer._replace(batch=batch, tokens=tokens // batch)

    def draw_shape(random: Random) -> Layer:
        return shape(random.choice(layers), log_uniform(random, 1, max(batches)))

    return Cases([shape(layer, batch) for layer in layers for batch in batches], draw_shape, rivals)


_LABEL = "key/value heads, batch x tokens"
_DECODE_PEERS = [
    _peer("vLLM's fused KDA", "KDA", _kda_decode, peers.vllm_ops),
    _peer("vLLM's Triton", "GDN", _gdn_decode, peers.triton_delta_rule),
]
_PREFILL_PEERS = [
    _peer("FlashKDA", "KDA", _flash_kda, peers.flash_kda),
    _peer("vLLM's Triton", "GDN", _gdn_prefill, peers.triton_delta_rule),
]

GRIDS = [
    Grid(
        "delta-decode",
        f"with the convolution and the gated norm, {_LABEL}",
        gpu=_decodes(_LAYERS, [1, 8, 64, 256], _DECODE_PEERS),
        cpu=_decodes(_CPU_LAYERS, [1, 8], _EAGER),
        floor=Ratios(1.2, 1.0),
        goal=Ratios(1.6, 1.15),
        in_place=True,
    ),
    Grid(
        "delta-prefill",
        f"the rule alone, {_LABEL}",
        gpu=_prefills(_LAYERS, 8192, [1, 2, 8, 32], _PREFILL_PEERS),
        cpu=_prefills(_CPU_LAYERS, 32, [1, 4], _EAGER),
        floor=Ratios(1.3, 1.0),
        goal=Ratios(2.2, 1.3),
        in_place=True,
    ),
]
