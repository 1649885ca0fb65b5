"""Fills a model from a checkpoint. Every weight is filled, and every tensor is used, harmless or refused.

transformers would draw a missing weight at random, skip a tensor that it does not know, and widen or wrap
quantised layers, so it only builds the empty model.
"""

import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts

import tenon
from tenon._checkpoint.config import empty_model
from tenon._checkpoint.formats import MXFP4, Kind, Quantization
from tenon._checkpoint.tensors import Matrix, Shape, Tensors
from tenon._limits import BLOCK
from tenon.transformers._mla import is_mla
from tenon.transformers._moe import expert_matrices
from tenon.transformers._quant import MLA_UP, weight_holders
from tenon.transformers._quantized import Group, QuantizedExperts, QuantizedLinear

_FP32 = ".e_score_correction_bias"  # DeepSeek-V3's routing turns on its small differences.
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"

# Parts of names as Mixtral's and Llama-4's checkpoints have them, and as the others do.
_RENAMED = {
    "block_sparse_moe": "mlp",
    "w1": "gate_proj",
    "w3": "up_proj",
    "w2": "down_proj",
    "language_model": "",
}
_ROPE_TABLE = re.compile(r"\.rotary_emb\.(inv_freq|original_inv_freq|cos_cached|sin_cached)$")
# Scales for an 8-bit cache or 8-bit attention, under each tool's names. In 16 bits nothing needs them.
_CACHE_SCALE = re.compile(
    r"\.self_attn\.((attn\.|[qkv]_proj\.)?(q|k|v|kv|prob)_(scale|zero_point)"
    r"|([qkv]_proj\.|prob_)output_scale|[qkv]_bmm_quantizer\._amax)$"
)
_SHARE_AN_INPUT = ("q_proj", "k_proj", "v_proj", "q_a_proj", "kv_a_proj_with_mqa"), ("gate_proj", "up_proj")
_GROUPS: dict[str | None, Group | None] = {
    "static": "tensor",
    "tensor": "tensor",
    "token": "token",
    "block": BLOCK,
    None: None,
}


def fill_model(config: Any, dtype: torch.dtype, stored: dict[str, Tensor], quantization: Quantization) -> Any:
    """Return the text model on the CPU, with quantised modules for the layers that are stored as codes."""
    text_config = config.get_text_config()
    model = empty_model(text_config, dtype=dtype)
    model.model.rotary_emb = type(model.model.rotary_emb)(text_config)  # Its buffers are computed.
    tensors = Tensors(stored, _model_name)
    _Filler(model, dtype, tensors, quantization).fill()
    tensors.drop(lambda key: _is_harmless(key, config))
    tensors.expect_none_left()
    return model.eval()


def _model_name(stored: str) -> str:
    name = ".".join(filter(None, (_RENAMED.get(part, part) for part in stored.split("."))))
    return f"model.{name}" if name.startswith(("embed_tokens.", "layers.", "norm.", "rotary_emb.")) else name


def _is_harmless(key: str, config: Any) -> bool:
    if config.model_type == "llama4" and key.startswith(("vision_model.", "multi_modal_projector.")):
        return True
    return bool(_ROPE_TABLE.search(key) or _CACHE_SCALE.search(key)) or _only_drafts_tokens(key, config)


def _only_drafts_tokens(key: str, config: Any) -> bool:
    """DeepSeek-V3's layers for multi-token prediction follow the model's own."""
    layer = re.match(r"model\.layers\.(\d+)\.", key)
    if layer is None or config.model_type != "deepseek_v3":
        return False
    return bool(0 <= int(layer[1]) - config.num_hidden_layers < config.num_mtp_layers)


class _Filler:
    def __init__(self, model: Any, dtype: torch.dtype, tensors: Tensors, quantization: Quantization) -> None:
        self._model, self._dtype, self._tensors, self._quantization = model, dtype, tensors, quantization
        self._state: dict[str, Tensor] = {}

    def fill(self) -> None:
        model = self._model
        paths = (f"model.{path}" for path in weight_holders(model.model))
        quantized = {path: module for path in paths if (module := self._quantized_module(path)) is not None}
        for path in quantized:
            model.set_submodule(path, nn.Identity())
        tied = model.config.tie_word_embeddings and self._take_tied()
        for key, wanted in model.state_dict().items():
            if key not in self._state:
                self._state[key] = self._weight(key, wanted.shape, self._type_of(key, wanted))
        model.load_state_dict(self._state, assign=True)
        if tied:
            model.lm_head.weight = model.model.embed_tokens.weight
        for path, module in quantized.items():
            model.set_submodule(path, module)
        for path, module in model.named_modules():
            _share_static_scales(module)
            if is_mla(module):
                self._take_cache_scale(path, module)

    def _type_of(self, key: str, wanted: Tensor) -> torch.dtype:
        return torch.float32 if key.endswith(_FP32) or wanted.dtype == torch.float32 else self._dtype

    def _take_tied(self) -> bool:
        """Either copy may be the one that was saved. As in transformers, two that differ stay apart."""
        shape, keys = self._model.lm_head.weight.shape, (_EMBEDDING, _HEAD)
        present = [key for key in keys if key in self._tensors] or [_EMBEDDING]
        copies = [self._weight(key, shape, self._dtype) for key in present]
        self._state |= {_EMBEDDING: copies[0], _HEAD: copies[-1]}
        return len(copies) == 1 or torch.equal(*copies)

    def _weight(self, key: str, shape: Shape, dtype: torch.dtype) -> Tensor:
        """A matrix that Tenon applies in 16 bits is widened, if it is stored in 8."""
        module, _, part = key.rpartition(".")
        if part == "weight" and len(shape) == 2 and self._tensors.holds_codes(module):
            return _widened(self._matrix(module, shape, "linear")).to(dtype)
        return self._tensors.floats(key, shape).to(dtype)

    def _matrix(self, path: str, shape: Shape, kind: Kind) -> Matrix:
        """The tensors show that it is quantised, so no list of ignored layers is asked."""
        names = [self._tensors.stored_name(f"{path}.weight").removesuffix(".weight"), path]
        return self._tensors.matrix(path, shape, self._quantization.format_of_codes(names, kind))

    def _quantized_module(self, path: str) -> nn.Module | None:
        module = self._model.get_submodule(path)
        if path.endswith(".experts"):
            return self._experts(path, module)
        if path.endswith(MLA_UP) or not self._tensors.holds_codes(path):
            return None
        format, weight, input_scale = self._matrix(path, module.weight.shape, "linear")
        bias = None if module.bias is None else self._weight(f"{path}.bias", module.bias.shape, self._dtype)
        return QuantizedLinear(weight, bias, _GROUPS[format.inputs], input_scale, format.cap)

    def _experts(self, path: str, module: Any) -> QuantizedExperts | None:
        """Experts are stored one by one, or in 16 bits as the two tensors that transformers keeps."""
        if f"{path}.gate_up_proj" in self._tensors or f"{path}.down_proj" in self._tensors:
            return None
        count, hidden, inner = expert_matrices(module)[1].shape
        shapes = {"gate_proj": (inner, hidden), "up_proj": (inner, hidden), "down_proj": (hidden, inner)}
        parts = [(f"{path}.{e}.{part}", shape) for e in range(count) for part, shape in shapes.items()]
        if not any(self._tensors.holds_codes(name) for name, _ in parts):
            self._stack(path, module, [self._weight(f"{x}.weight", shape, self._dtype) for x, shape in parts])
            return None
        matrices = [self._matrix(name, shape, "experts") for name, shape in parts]
        for (name, _), (format, weight, _) in zip(parts, matrices, strict=True):
            if (format, weight.codes.dtype) != (matrices[0].format, matrices[0].weight.codes.dtype):
                self._tensors.refuse(name, f"is {format} in {weight.codes.dtype}", "one format for a layer")
        # Gate and up each have their own blocks, so up must start on a boundary. Zeros change no result.
        padding = -inner % matrices[0].format.granule
        return QuantizedExperts(
            _joined([x for index, x in enumerate(matrices) if index % 3 != 2], count, (0, 0, 0, padding)),
            _joined(matrices[2::3], count, (0, padding)),
            module.act_fn,
        )

    def _stack(self, path: str, module: Any, matrices: list[Tensor]) -> None:
        """`matrices` has gate, up and down for each expert in turn."""
        gate_up = torch.cat([x for index, x in enumerate(matrices) if index % 3 != 2])
        down = torch.stack(matrices[2::3])
        for key, weight in (("gate_up_proj", gate_up.unflatten(0, (len(down), -1))), ("down_proj", down)):
            self._state[f"{path}.{key}"] = weight.mT if isinstance(module, Llama4TextExperts) else weight

    def _take_cache_scale(self, path: str, module: Any) -> None:
        """A latent cache may be kept in fp8, and then has the keys' scale."""
        keys = (f"{path}.{part}" for part in ("k_scale", "kv_scale", "attn.k_scale", "k_proj.k_scale"))
        if key := next((key for key in keys if key in self._tensors), None):
            module.kv_scale = self._tensors.positive_number(key)


def _share_static_scales(module: nn.Module) -> None:
    """Layers with one input quantise it once, by the largest of their scales, as in vLLM."""
    for names in _SHARE_AN_INPUT:
        layers = [
            x for name, x in module.named_children() if name in names and isinstance(x, QuantizedLinear)
        ]
        for code_type in {layer.code_type for layer in layers}:
            static = [x for x in layers if x.input_scale is not None and x.code_type == code_type]
            for layer in static:
                layer.input_scale = max(x.input_scale or 0.0 for x in static)


def _widened(matrix: Matrix) -> Tensor:
    codes, scales = matrix.weight
    if matrix.format.weights == "block":
        scales = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
    return codes.float() * scales[: codes.shape[0], : codes.shape[1]]


def _joined(matrices: list[Matrix], experts: int, padding: tuple[int, ...]) -> QuantizedLinear:
    """Join the matrices' rows and deal them to the experts, which share the largest static input scale."""
    format, first, _ = matrices[0]
    codes, scales = [], []
    for _, weight, _ in matrices:
        rows = weight.codes.view(torch.int8)
        codes.append(nn.functional.pad(rows, padding) if any(padding) else rows)
        if format == MXFP4:
            scales.append(weight.scales.view(torch.uint8))
        else:
            scales.append(weight.scales if format.weights == "block" else weight.scales.expand(len(rows), 1))
    parts = torch.cat(codes).view(first.codes.dtype), torch.cat(scales)
    static = max((x.input_scale for x in matrices if x.input_scale is not None), default=None)
    weight = tenon.Quantized(*(x.unflatten(0, (experts, -1)) for x in parts))
    return QuantizedLinear(weight, None, _GROUPS[format.inputs], static)
