"""Hands out a checkpoint's tensors, each once and only as its format has it, and names any left over."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

import tenon
from tenon._checkpoint.formats import MXFP4, NVFP4, Format
from tenon._checkpoint.packing import Stored, by_row, shapes_of
from tenon._limits import BLOCK

_FLOATS = torch.bfloat16, torch.float16, torch.float32, torch.float64
_CODES = {"int8": (torch.int8,), "fp8": (torch.float8_e4m3fn, torch.float8_e4m3fnuz)}
_PAIRS = torch.uint8, torch.int8, torch.float4_e2m1fn_x2  # Of fp4 codes
_POWERS = torch.uint8, torch.float8_e8m0fnu
_WORDS = (torch.int32,)
# Each tool's name for the part. Whatever their names, scales multiply the codes.
_WEIGHT = "weight", "weight_packed", "qweight"
_WEIGHT_SCALE = "weight_scale", "weight_scale_inv", "scale"
_GLOBAL_SCALE = "weight_scale_2", "weight_global_scale"  # But the last of these divides.
_INPUT_SCALE = "input_scale", "activation_scale", "act_scale"
_STACK = re.compile(r"\.experts\.[a-z_]+$")  # One matrix of every expert, as one tensor
_NAMES_SHOWN = 3
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")

Shape = tuple[int, ...]


class Matrix(NamedTuple):
    """A layer with quantised inputs, or a stack of them. `input_scale` is there if they are static."""

    format: Format
    weight: tenon.Quantized
    input_scale: float | None


class Tensors:
    """Tensors are asked for under the model's names, which `rename` gives; errors have the checkpoint's."""

    def __init__(self, stored: dict[str, Tensor], rename: Callable[[str], str]) -> None:
        self._left: dict[str, Tensor] = {}
        self._stored_names: dict[str, str] = {}
        self._spare: set[str] = set()  # These may go unused.
        for name, tensor in stored.items():
            if (key := rename(name)) in self._left:
                self.refuse(key, f"is also there as {name}", "it once")
            self._left[key], self._stored_names[key] = tensor, name
        # How the checkpoint spells each kind of module, whatever its numbers
        self._spellings = {
            _NUMBER.sub("{}", key.rpartition(".")[0]): name.rpartition(".")[0]
            for key, name in self._stored_names.items()
        }

    def __contains__(self, key: str) -> bool:
        return key in self._left

    def stored_name(self, key: str) -> str:
        """Return the checkpoint's name for a tensor. One that it lacks is named like its fellows."""
        if key in self._stored_names:
            return self._stored_names[key]
        module, _, part = key.rpartition(".")
        numbers = iter(_NUMBER.findall(module))
        spelling = self._spellings.get(_NUMBER.sub("{}", module), module)
        return f"{_NUMBER.sub(lambda _: next(numbers), spelling)}.{part}"

    def stored_module(self, module: str) -> str:
        weight = self.stored_name(self._spelling(module, _WEIGHT))
        return weight.removesuffix("_packed").removesuffix(".weight").removesuffix(".qweight")

    def refuse(self, key: str, came: str, expected: str) -> NoReturn:
        raise ValueError(f"{self.stored_name(key)} {came}, expected {expected}")

    def drop(self, is_harmless: Callable[[str], object]) -> None:
        self._left = {key: x for key, x in self._left.items() if not is_harmless(key)}

    def expect_none_left(self) -> None:
        if names := sorted(map(self.stored_name, self._left.keys() - self._spare)):
            more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            raise ValueError(
                f"{', '.join(names[:_NAMES_SHOWN])}{more} {'are' if names[1:] else 'is'} in the checkpoint, "
                "expected only tensors that the model and its format use"
            )

    def holds(self, module: str) -> bool:
        return self._spelling(module, _WEIGHT) in self._left

    def holds_codes(self, module: str) -> bool:
        return self.holds(module) and self._left[self._spelling(module, _WEIGHT)].dtype not in _FLOATS

    def floats(self, key: str, *shapes: Shape) -> Tensor:
        return self._take(key, _FLOATS, shapes)

    def weight(self, module: str, shape: Shape) -> Tensor:
        return self.floats(self._spelling(module, _WEIGHT), shape)

    def scale(self, key: str, *shapes: Shape) -> float:
        """Return a static scale, or the largest of several if they have one of these shapes."""
        values = self.floats(key, (1,), (), (1, 1), *shapes).flatten().tolist()
        for value in values:
            if not 0 < value < torch.inf:
                self.refuse(key, f"is {value}", "a positive, finite scale")
        return float(max(values))

    def matrix(self, module: str, shape: Shape, format: Format, transposed: bool = False) -> Matrix | Stored:
        """`shape` is [N, K], or [experts, N, K]. The checkpoint may hold each matrix `transposed`."""
        key, (*stack, rows, columns) = self._spelling(module, _WEIGHT), shape
        if format.is_lacking:
            raise ValueError(f"{self.stored_name(key)}: Tenon has no kernel for {format}")
        if format.weights is None:
            came = f"has type {self._left[key].dtype}"
            self.refuse(key, came, "16-bit floats, as no quantisation settings cover it")
        if format in (MXFP4, NVFP4) and columns % format.group:
            self.refuse(key, f"stands for {columns} columns", f"a multiple of {format.group} in {format}")
        parts = 2 if module.endswith(".gate_up_proj") else 1
        if format.weights == "block" and parts == 2 and rows // 2 % BLOCK:
            self.refuse(key, f"has {rows // 2} gate rows", f"a multiple of {BLOCK}, or gate and up apart")
        matrix: Matrix | Stored
        if format.is_weight_only and format.is_integer:
            matrix = self._integers(module, shape, format, transposed)
        elif format.bits == 4:
            matrix = self._fp4(module, shape, format, parts, transposed)
        else:
            codes = self._matrices(key, _CODES[format.codes], shape, transposed)
            scales = self._weight_scales(
                self._spelling(module, _WEIGHT_SCALE), shape, format, parts, transposed
            )
            input_scale = None
            if format.inputs == "static":
                shapes = (*stack,), (*stack, 1), (*stack, parts)
                input_scale = self.scale(self._spelling(module, _INPUT_SCALE), *shapes)
            matrix = Matrix(format, tenon.Quantized(codes, scales), input_scale)
            matrix = Stored(format, rows, columns, codes, scales) if format.is_weight_only else matrix
        self._drop_defaults(module, shape, format)
        return matrix

    def _integers(self, module: str, shape: Shape, format: Format, transposed: bool) -> Stored:
        *stack, rows, columns = shape
        if format.packing:
            keys = [f"{module}.{part}" for part in ("qweight", "scales", "qzeros")]
        else:
            keys = [
                self._spelling(module, x) for x in (["weight_packed"], _WEIGHT_SCALE, ["weight_zero_point"])
            ]
        shapes = [(*stack, *each) for each in shapes_of(format, rows, columns)]
        codes = self._matrices(keys[0], _WORDS, shapes[0], transposed)
        scales = self._matrices(keys[1], _FLOATS, shapes[1], transposed)
        if not scales.isfinite().all():  # AutoRound's may be negative.
            self.refuse(keys[1], "holds NaN or infinity", "scales")
        zeros = None
        if format.zeros or format.packing:
            zeros = self._matrices(keys[2], _WORDS, shapes[2], transposed)
        if zeros is not None and not format.zeros:  # Tools disagree on whether the middle is stored less one.
            middles = (0x77, 0x88) if format.bits == 4 else (0x7F, 0x80)
            if not any((zeros.flatten().view(torch.uint8) == middle).all() for middle in middles):
                self.refuse(keys[2], "holds other zero points", "the middle code, as sym is true")
            zeros = None
        return Stored(format, rows, columns, codes, scales, zeros)

    def _fp4(self, module: str, shape: Shape, format: Format, parts: int, transposed: bool) -> Stored:
        *stack, rows, columns = shape
        shapes, key = shapes_of(format, rows, columns), self._spelling(module, _WEIGHT_SCALE)
        codes = self._matrices(self._spelling(module, _WEIGHT), _PAIRS, (*stack, *shapes.codes), transposed)
        types = _POWERS if format == MXFP4 else (torch.float8_e4m3fn,)
        scales = self._matrices(key, types, (*stack, *shapes.scales), transposed).view(types[-1])
        self._check_scales(key, scales.float())
        self._spare |= {self._spelling(module, [part]) for part in ("input_scale", "input_global_scale")}
        if format == MXFP4:
            return Stored(format, rows, columns, codes.view(torch.uint8), scales.view(torch.uint8))
        key = self._spelling(module, _GLOBAL_SCALE)
        whole = self.floats(key, (), (1,), (*stack,), (*stack, 1), (*stack, parts)).float()
        whole = 1 / whole if key.endswith("global_scale") else whole
        self._check_scales(key, whole)
        whole = (whole.expand(stack) if stack and whole.dim() < 2 else whole).reshape(*stack, -1)
        row_scales = by_row(whole, [rows // whole.shape[-1]] * whole.shape[-1])
        return Stored(format, rows, columns, codes.view(torch.uint8), scales, row_scales=row_scales)

    def _spelling(self, module: str, parts: Sequence[str]) -> str:
        keys = [f"{module}.{part}" for part in parts]
        if _STACK.search(module):  # `down_proj` may have `down_proj_scale` or `down_proj_weight_scale`.
            suffixes = [f"_{part}".removeprefix("_weight") for part in parts] + [f"_{x}" for x in parts]
            keys = [module + suffix for suffix in suffixes] + keys
        return next((key for key in keys if key in self._left), keys[0])

    def _take(self, key: str, dtypes: Iterable[torch.dtype], shapes: Iterable[Shape]) -> Tensor:
        if key not in self._left:
            self.refuse(key, "is missing", "it in the checkpoint")
        tensor = self._left.pop(key)
        if tensor.dtype not in dtypes:
            self.refuse(key, f"has type {tensor.dtype}", " or ".join(map(str, dtypes)))
        if tensor.shape not in shapes:
            expected = " or ".join(str(list(shape)) for shape in dict.fromkeys(shapes))
            self.refuse(key, f"has shape {list(tensor.shape)}", expected)
        return tensor

    def _matrices(self, key: str, dtypes: Iterable[torch.dtype], shape: Shape, transposed: bool) -> Tensor:
        if transposed:
            return self._take(key, dtypes, [(*shape[:-2], shape[-1], shape[-2])]).mT
        return self._take(key, dtypes, [shape])

    def _check_scales(self, key: str, scales: Tensor) -> None:
        if not (scales.isfinite() & (scales >= 0)).all():
            self.refuse(key, "holds NaN, infinity or a negative number", "scales")

    def _weight_scales(self, key: str, shape: Shape, format: Format, parts: int, transposed: bool) -> Tensor:
        """Return the fp32 scales of 8-bit codes, for each block or row.

        A matrix of several `parts`, as gate and up, may have a scale for each.
        """
        *stack, rows, columns = shape
        shapes: list[Shape]
        if format.weights == "block":
            if key not in self._left:
                self.refuse(f"{key}_inv", f"(or {key.rpartition('.')[2]}) is missing", "it in the checkpoint")
            down, across = (-(-rows // BLOCK), -(-columns // BLOCK))[:: -1 if transposed else 1]
            shapes = [(*stack, down, across), (*stack, down, 1, across, 1)]
            scales = self._take(key, (*_FLOATS, *_POWERS), shapes)
            scales = scales.view(torch.float8_e8m0fnu) if scales.dtype in _POWERS else scales
            scales = scales.reshape(*stack, down, across)
            scales = scales.mT if transposed else scales
        else:
            counts = (1, parts, rows) if format.weights == "tensor" else (rows,)
            shapes = [(*stack, *x) for count in counts for x in ((count,), (count, 1))]
            shapes += [(*stack, 1, count) for count in counts if transposed]
            shapes += [(*stack,), (1,), ()] if format.weights == "tensor" else []
            scales = self.floats(key, *shapes)
            scales = scales.expand(shape[:-2]) if stack and scales.dim() < 2 else scales
            scales = scales.reshape(*stack, -1, 1)
            scales = scales.repeat_interleave(rows // scales.shape[-2], -2)
        self._check_scales(key, scales := scales.float())
        return scales

    def _drop_defaults(self, module: str, shape: Shape, format: Format) -> None:
        """Some tools store parts that say nothing new."""
        for part in ("weight_zero_point", "input_zero_point"):
            if (key := self._spelling(module, [part])) in self._left and self._left.pop(key).float().any():
                self.refuse(key, "is not zero", "symmetric quantisation")
        for part, values in (("weight_shape", list(shape)), ("input_scale_ub", [format.cap])):
            if (key := f"{module}.{part}") in self._left and self._left[key].flatten().tolist() == values:
                del self._left[key]
        if format.packing and (key := f"{module}.bias") in self._left and not self._left[key].any():
            self._spare.add(key)  # AutoGPTQ gives every layer one.
        if format.is_weight_only and (key := self._spelling(module, ["g_idx", "weight_g_idx"])) in self._left:
            groups = self._take(key, (torch.int32, torch.int64), [(*shape[:-2], shape[-1])])
            if (groups != torch.arange(shape[-1]) // (format.group or shape[-1])).any():
                self.refuse(key, "is in act-order", "groups that are runs of a row")
