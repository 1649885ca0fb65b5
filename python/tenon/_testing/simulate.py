"""The quantisation schemes in plain PyTorch: round weights and inputs, and multiply in fp32."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

# The (rows, columns) that share a scale, in an input [tokens, K] and in a weight [N, K]. None: all of them.
Tile = tuple[int | None, int | None]
SCHEMES: dict[str, tuple[Tile, Tile]] = {
    "int8": ((1, None), (1, None)),
    "fp8": ((1, None), (1, None)),
    "fp8-tensor": ((None, None), (None, None)),
    "fp8-block": ((1, 128), (128, 128)),
}


def rounded(x: Tensor, dtype: torch.dtype, tile: Tile, scale: Tensor | None = None) -> Tensor:
    """Return the matrix x in fp32, after a trip through `dtype` with one scale for each tile."""
    # As a tensor, because a GPU would multiply by the reciprocal of a number.
    largest = torch.tensor(127.0 if dtype == torch.int8 else torch.finfo(dtype).max, device=x.device)
    rows, columns = x.shape
    height, width = tile[0] or rows, tile[1] or columns
    tiles = nn.functional.pad(x.float(), (0, -columns % width, 0, -rows % height))
    tiles = tiles.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    if scale is None:
        scale = tiles.abs().amax((1, 3), keepdim=True).clamp(min=1e-10) / largest
    codes: Tensor = (tiles * (1 / scale)).clamp(-largest, largest)
    codes = codes.round() if dtype == torch.int8 else codes.to(dtype).float()
    return (codes * scale).flatten(2).flatten(0, 1)[:rows, :columns]


class SimulatedLinear(nn.Module):
    """A linear layer with an fp32 weight that is already rounded. It rounds its inputs, if given how."""

    def __init__(self, weight: Tensor, bias: Tensor | None, *rounding: Any) -> None:
        super().__init__()
        self.weight, self.bias = weight, None if bias is None else bias.detach().float()
        self._rounding = rounding

    def forward(self, x: Tensor) -> Tensor:
        inputs = rounded(x.flatten(0, -2), *self._rounding).reshape(x.shape) if self._rounding else x.float()
        return nn.functional.linear(inputs, self.weight, self.bias).to(x.dtype)


def rounded_to_mxfp4(x: Tensor) -> Tensor:
    """Return the matrix x in fp32, after a trip through e2m1 with a scale 2^n for each 32 elements."""
    groups = x.float().unflatten(1, (-1, 32))
    fraction, exponent = groups.abs().amax(-1, keepdim=True).frexp()
    scale = (1 << (exponent + (fraction >= 0.875) + 30).long()).float() / 2**33
    codes = (groups / scale).clamp(-6, 6)
    spacing = torch.where(codes.abs() < 2, 0.5, torch.where(codes.abs() < 4, 1.0, 2.0))
    return torch.flatten((codes / spacing).round() * spacing * scale, 1)


def rounded_to_int4(x: Tensor) -> Tensor:
    """Return the matrix x in fp32, after a trip through 16 steps that span each 128 elements and hold 0.

    The steps are kept in x's type.
    """
    parts = []
    for part in x.float().split(128, 1):
        low, high = part.amin(1, keepdim=True).clamp(max=0), part.amax(1, keepdim=True).clamp(min=0)
        step = ((high - low) / 15).to(x.dtype).float().clamp(min=1e-30)
        zero = (-low / step).round().clamp(0, 15)
        parts.append(((part / step).round().add(zero).clamp(0, 15) - zero) * step)
    return torch.cat(parts, 1)


class SimulatedExperts(nn.Module):
    """Routed experts with fp32 weights [E, 2I, D] and [E, D, I] that are already rounded.

    `roundings` has the arguments of `rounded` for the inputs of each, or is None for 16-bit inputs.
    """

    def __init__(self, gate_up: Tensor, down: Tensor, act_fn: nn.Module, roundings: Any = None) -> None:
        super().__init__()
        self.gate_up, self.down, self.act_fn, self._roundings = gate_up, down, act_fn, roundings

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor, weight_first: bool = False) -> Tensor:
        weights, columns = weights.float()[..., None], ids[..., None]
        products = torch.einsum("td,end->ten", self._input(0, x), self.gate_up).take_along_dim(columns, 1)
        gate, up = (products * weights if weight_first else products).chunk(2, -1)
        h = self._input(1, (self.act_fn(gate) * up).to(x.dtype).flatten(0, 1)).view(gate.shape)
        y = torch.einsum("tki,edi->tked", h, self.down).take_along_dim(columns[..., None], 2)[:, :, 0]
        return (y if weight_first else y * weights).sum(1).to(x.dtype)

    def _input(self, stage: int, x: Tensor) -> Tensor:
        return x.float() if self._roundings is None else rounded(x, *self._roundings[stage])


class SimulatedLlama4Moe(nn.Module):
    """Llama-4's own module sends every token to every expert, so its experts cannot just be swapped."""

    def __init__(self, module: Any, experts: SimulatedExperts) -> None:
        super().__init__()
        self.router, self.shared_expert, self.experts = module.router, module.shared_expert, experts

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = x.flatten(0, -2)
        scores, logits = self.router(x)
        weights, ids = scores.topk(self.router.top_k)
        return self.shared_expert(x) + self.experts(x, ids, weights, weight_first=True), logits


def set_experts(model: nn.Module, name: str, experts: SimulatedExperts) -> None:
    """Put simulated experts in the place of the named ones."""
    owner = name.removesuffix(".experts")
    if owner.endswith("feed_forward"):
        model.set_submodule(owner, SimulatedLlama4Moe(model.get_submodule(owner), experts))
    else:
        model.set_submodule(name, experts)


def simulate(model: Any, scheme: str, fp8: torch.dtype = torch.float8_e4m3fn) -> Any:
    """Put the decoder layers' linear layers and experts of a stock model under the scheme, in place."""
    dtype = torch.int8 if scheme == "int8" else fp8
    tiles = SCHEMES.get(scheme)

    def rounded_weight(x: Tensor) -> Tensor:
        if tiles is None:
            return {"mxfp4": rounded_to_mxfp4, "int4": rounded_to_int4}[scheme](x)
        return rounded(x, dtype, tiles[1])

    layers = model.model.layers
    for name, layer in list(layers.named_modules()):
        if name.endswith(".experts"):
            stored = (layer.gate_up_proj.detach(), layer.down_proj.detach())
            gate_up, down = (
                torch.stack([rounded_weight(x.T if "feed_forward" in name else x) for x in each])
                for each in stored
            )
            roundings = None if tiles is None else [(dtype, tiles[0])] * 2
            set_experts(layers, name, SimulatedExperts(gate_up, down, layer.act_fn, roundings))
        elif name.endswith(".kv_b_proj"):  # This is how prefill applies it; decode rounds other inputs.
            if scheme.startswith("fp8"):
                weight = rounded(layer.weight.detach(), dtype, (None, None))
                layers.set_submodule(name, SimulatedLinear(weight, None, dtype, (1, None)))
        elif type(layer) is nn.Linear and scheme != "mxfp4":
            weight, rounding = (
                rounded_weight(layer.weight.detach()),
                () if tiles is None else (dtype, tiles[0]),
            )
            layers.set_submodule(name, SimulatedLinear(weight, layer.bias, *rounding))
    return model


class RoundedCache(DynamicCache):
    """Gives a stock DeepSeek model an fp8 cache: what it has stored comes back rounded to e4m3."""

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        parts = key_states, value_states  # The latent, and the RoPE part
        latent, rope = (x.to(torch.float8_e4m3fn).to(x.dtype) for x in parts)
        stored = super().update(latent, rope, *args, **kwargs)
        if (new := latent.shape[2]) == 1:
            return stored
        # As in Tenon's prefill, the new tokens see each other unrounded.
        return [torch.cat([all_[:, :, :-new], x], 2) for all_, x in zip(stored, parts, strict=True)]
