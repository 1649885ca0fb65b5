"""Gated rows and attention residuals."""

from tenon._testing.gate import attention_residual_call, gated_rms_norm_call, output_gate_call
from tenon._testing.memory import BF16, FP16, FP32
from tests.support.cases import case, check_each, in_types, large

ROWS = [
    case(shape=(5, 3, 128), function="silu"),
    case(shape=(2, 1536), function="sigmoid", in_place=True),
    case(shape=(3, 37), pad=3, offset=1),
    case(shape=(1, 8200), dtype=BF16, in_place=True),
    large(shape=(8192, 12, 128), dtype=BF16),
]
test_output_gate = check_each(output_gate_call, in_types(ROWS, (BF16, FP16, FP32)))
test_gated_rms_norm = check_each(
    gated_rms_norm_call, in_types([*ROWS, case(weight=None), case(weight=FP32)], (BF16, FP16, FP32))
)

RESIDUALS = [
    *(case(banked=banked, width=520, in_place=True) for banked in (0, 4, 5)),
    case(tokens=1, width=7168, banked=8, keep="next", dtype=BF16),
    case(banked=11, logit_std=60.0, norm=False),
    case(add=False, keep=True),
    case(width=37, pad=3, offset=1, keep="next"),
    large(tokens=1024, width=7168, banked=8, in_place=True, dtype=BF16),
]
test_attention_residual = check_each(attention_residual_call, in_types(RESIDUALS))
