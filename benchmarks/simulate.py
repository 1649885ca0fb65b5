"""The quantisation schemes in plain PyTorch: round weights and inputs to 8 bits, and multiply in fp32."""

from typing import Any

import torch
from torch import Tensor, nn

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
    codes = (tiles * (1 / scale)).clamp(-largest, largest)
    codes = codes.round() if dtype == torch.int8 else codes.to(dtype).float()
    return (codes * scale).flatten(2).flatten(0, 1)[:rows, :columns]


class SimulatedLinear(nn.Module):
    """A linear layer with an fp32 weight that is already rounded. It rounds its inputs."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, tile: Tile, scale: Tensor | None = None
    ) -> None:
        super().__init__()
        self.weight, self.bias = weight, None if bias is None else bias.detach().float()
        self._rounding = (dtype, tile, scale)

    def forward(self, x: Tensor) -> Tensor:
        inputs = rounded(x.flatten(0, -2), *self._rounding).reshape(x.shape)
        return nn.functional.linear(inputs, self.weight, self.bias).to(x.dtype)


def simulate(model: Any, scheme: str, fp8: torch.dtype = torch.float8_e4m3fn) -> Any:
    """Put the decoder layers' linear layers of a stock model under the scheme, in place."""
    dtype = torch.int8 if scheme == "int8" else fp8
    input_tile, weight_tile = SCHEMES[scheme]
    layers = model.model.layers
    for name, layer in list(layers.named_modules()):
        if isinstance(layer, nn.Linear):
            weight = rounded(layer.weight.detach(), dtype, weight_tile)
            layers.set_submodule(name, SimulatedLinear(weight, layer.bias, dtype, input_tile))
    return model
