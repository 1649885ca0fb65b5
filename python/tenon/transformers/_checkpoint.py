"""Fills a model from a checkpoint. Every weight is filled, and every tensor is used, harmless or refused.

transformers would draw a missing weight at random, skip a tensor that it does not know, and widen or wrap
quantised layers, so it only builds the empty model.
"""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts

import tenon
from tenon._checkpoint.config import empty_model
from tenon._checkpoint.formats import EXPERT_MATRICES, Quantization, expert_names
from tenon._checkpoint.packing import Stored, pack, widen
from tenon._checkpoint.tensors import Matrix, Shape, Tensors
from tenon._limits import BLOCK
from tenon.ops.packed import stack_experts
from tenon.transformers._mla import is_mla
from tenon.transformers._moe import expert_matrices
from tenon.transformers._quant import MLA_UP, weight_holders
from tenon.transformers._quantized import Group, PackedLinear, QuantizedExperts, QuantizedLinear
from tenon.transformers._weights import page_out

_FP32 = ".e_score_correction_bias"  # DeepSeek-V3's routing turns on its small differences.
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"

# Parts of names as Mixtral's and Llama-4's checkpoints have them, and as the others do.
_RENAMED = {
    "block_sparse_moe": "mlp",
    "w1": "gate_proj",
    "w3": "up_proj",
    "w13": "gate_up_proj",
    "w2": "down_proj",
}
_PART = re.compile(rf"(?<=\.)({'|'.join(_RENAMED)})(?![^._])")
_ROPE_TABLE = re.compile(r"\.rotary_emb\.(inv_freq|original_inv_freq|cos_cached|sin_cached)$")
# Scales for an 8-bit cache or 8-bit attention, under each tool's names. In 16 bits nothing needs them.
_CACHE_SCALE = re.compile(
    r"\.self_attn\.((attn\.|[qkv]_proj\.)?(q|k|v|kv|prob)_(scale|zero_point)"
    r"|([qkv]_proj\.|prob_)output_scale|[qkv]_bmm_quantizer\._amax)$"
)
_SHARE_AN_INPUT = ("q_proj", "k_proj", "v_proj", "q_a_proj", "kv_a_proj_with_mqa"), ("gate_proj", "up_proj")
_GROUPS: dict[str | None, Group] = {"static": "tensor", "tensor": "tensor", "token": "token", "block": BLOCK}
_VISION = re.compile(r"(model\.)?(vision_model|vision_tower|multi_modal_projector|mm_projector)\.")


class _Part(NamedTuple):
    """A stored matrix of one expert, or with a third dimension that of every expert."""

    module: str
    shape: Shape
    expert: int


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
    name = _PART.sub(lambda part: _RENAMED[part[0]], stored).replace("language_model.", "")
    return f"model.{name}" if name.startswith(("embed_tokens.", "layers.", "norm.", "rotary_emb.")) else name


def _is_harmless(key: str, config: Any) -> bool:
    text = config.get_text_config()
    if text is not config and _VISION.match(key):
        return True
    return bool(_ROPE_TABLE.search(key) or _CACHE_SCALE.search(key)) or _only_drafts_tokens(key, text)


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
        """A matrix that Tenon applies in 16 bits is widened, if it is stored in fewer."""
        module, _, part = key.rpartition(".")
        if part == "weight" and len(shape) == 2 and self._tensors.holds_codes(module):
            return _widened(self._matrix(module, shape)).to(dtype)
        return self._tensors.floats(key, shape).to(dtype)

    def _matrix(self, path: str, shape: Shape) -> Matrix | Stored:
        """The tensors show that it is quantised, so no list of ignored layers is asked."""
        format = self._quantization.format_of_codes([self._tensors.stored_module(path), path], "linear")
        return self._tensors.matrix(path, shape, format)

    def _quantized_module(self, path: str) -> nn.Module | None:
        module = self._model.get_submodule(path)
        if path.endswith(".experts"):
            return self._experts(path, module)
        if path.endswith(MLA_UP) or not self._tensors.holds_codes(path):
            return None
        matrix = self._matrix(path, module.weight.shape)
        bias = None if module.bias is None else self._weight(f"{path}.bias", module.bias.shape, self._dtype)
        if isinstance(matrix, Stored):
            return PackedLinear(_packed(matrix, self._dtype), bias)
        format, weight, input_scale = matrix
        return QuantizedLinear(weight, bias, _GROUPS[format.inputs], input_scale, format.cap)

    def _experts(self, path: str, module: Any) -> QuantizedExperts | None:
        count, hidden, inner = expert_matrices(module)[1].shape
        gate_up, down = self._expert_parts(path, count, hidden, inner)
        parts, transposed = [*gate_up, *down], isinstance(module, Llama4TextExperts)
        if not any(self._tensors.holds_codes(part.module) for part in parts):
            self._state[f"{path}.gate_up_proj"] = self._stack(gate_up, count, transposed)
            self._state[f"{path}.down_proj"] = self._stack(down, count, transposed)
            return None
        matrices: list[Any] = [self._expert_matrix(path, part, transposed) for part in parts]
        kinds = [(x.format, (x if isinstance(x, Stored) else x.weight).codes.dtype) for x in matrices]
        for part, (format, dtype) in zip(parts, kinds, strict=True):
            if (format, dtype) != kinds[0]:
                self._tensors.refuse(part.module, f"is {format} in {dtype}", "one format for a layer")
        if matrices[0].format.is_weight_only:
            first, second = matrices[: len(gate_up)], matrices[len(gate_up) :]
            return QuantizedExperts(
                _packed_experts(first, count, self._dtype),
                _packed_experts(second, count, self._dtype),
                module.act_fn,
            )
        # Gate and up each have their own blocks, so up must start on a boundary. Zeros change no result.
        padding = -inner % matrices[0].format.granule
        return QuantizedExperts(
            _joined(matrices[: len(gate_up)], count, (0, 0, 0, padding)),
            _joined(matrices[len(gate_up) :], count, (0, padding)),
            module.act_fn,
        )

    def _expert_parts(self, path: str, count: int, hidden: int, inner: int) -> list[list[_Part]]:
        """Return the parts of gate_up and of down. Experts are stacked or apart, and so are gate and up."""
        shapes = {"gate_up_proj": (2 * inner, hidden)}, {"down_proj": (hidden, inner)}
        if any(self._tensors.holds(f"{path}.{name}") for each in shapes for name in each):
            return [[_Part(f"{path}.{name}", (count, *x), 0) for name, x in each.items()] for each in shapes]
        if not any(self._tensors.holds(f"{path}.{e}.gate_up_proj") for e in range(count)):
            shapes = dict.fromkeys(("gate_proj", "up_proj"), (inner, hidden)), shapes[1]
        return [
            [_Part(f"{path}.{e}.{name}", shape, e) for e in range(count) for name, shape in each.items()]
            for each in shapes
        ]

    def _expert_matrix(self, path: str, part: _Part, transposed: bool) -> Matrix | Stored:
        """Only a stack has the model's own orientation."""
        stored, leaf = self._tensors.stored_module(part.module), part.module.rpartition(".")[2]
        layers = stored.rpartition(".experts.")[0] + ".experts", path
        matrix = leaf if leaf in EXPERT_MATRICES else "gate_proj"
        names = [name for layer in layers for name in expert_names(layer, part.expert, matrix)]
        format = self._quantization.format_of_codes(names, "experts")
        return self._tensors.matrix(part.module, part.shape, format, transposed and len(part.shape) == 3)

    def _stack(self, parts: list[_Part], count: int, transposed: bool) -> Tensor:
        """Return 16-bit experts as the model holds them."""
        if len(parts[0].shape) == 3:
            [(name, (_, n, k), _)] = parts
            return self._tensors.weight(name, (count, k, n) if transposed else (count, n, k)).to(self._dtype)
        rows = [self._tensors.weight(part.module, part.shape).to(self._dtype) for part in parts]
        stack: Tensor = torch.cat(rows).unflatten(0, (count, -1))
        return stack.mT if transposed else stack

    def _take_cache_scale(self, path: str, module: Any) -> None:
        """A latent cache may be kept in fp8, and then has the keys' scale."""
        keys = (f"{path}.{part}" for part in ("k_scale", "kv_scale", "attn.k_scale", "k_proj.k_scale"))
        if key := next((key for key in keys if key in self._tensors), None):
            module.kv_scale = self._tensors.scale(key)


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


def _packed(matrix: Stored, dtype: torch.dtype) -> tenon.PackedWeight:
    weight = pack([matrix], dtype)
    page_out(matrix.codes)
    return weight


def _packed_experts(matrices: list[Stored], count: int, dtype: torch.dtype) -> PackedLinear:
    """`matrices` is one stack, or has each expert's in turn."""
    if matrices[0].codes.dim() == 3:
        experts = [[matrices[0].select(e)] for e in range(count)]
    else:
        each = len(matrices) // count
        experts = [matrices[e * each : (e + 1) * each] for e in range(count)]
    weight = stack_experts(count, lambda e: pack(experts[e], dtype))
    for matrix in matrices:
        page_out(matrix.codes)
    return PackedLinear(weight, None)


def _widened(matrix: Matrix | Stored) -> Tensor:
    if isinstance(matrix, Stored):
        return widen(matrix)
    codes, scales = matrix.weight
    if matrix.format.weights == "block":
        scales = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
    return codes.float() * scales[: codes.shape[0], : codes.shape[1]]


def _joined(matrices: list[Matrix], experts: int, padding: tuple[int, ...]) -> QuantizedLinear:
    """Join the matrices' rows and deal them to the experts, which share the largest static input scale."""
    format, first, _ = matrices[0]
    codes, scales = [], []
    for _, weight, _ in matrices:
        rows = weight.codes.view(torch.int8).flatten(0, -2)
        codes.append(nn.functional.pad(rows, padding) if any(padding) else rows)
        scales.append(weight.scales.flatten(0, -2))
    parts = torch.cat(codes).view(first.codes.dtype), torch.cat(scales)
    static = max((x.input_scale for x in matrices if x.input_scale is not None), default=None)
    weight = tenon.Quantized(*(x.unflatten(0, (experts, -1)) for x in parts))
    return QuantizedLinear(weight, None, _GROUPS[format.inputs], static)
