"""Draws the quantisers and the recoders."""

import torch

from tenon._testing.quant import (
    activation_quantize_call,
    convert_call,
    norm_quantize_call,
    quantize_call,
    shuffle_scales_call,
)
from tenon.reference._quant import E8M0, FP4
from tests.property.dice import round_up
from tests.property.drawers.rowwise import activation_options, matrix_shape, rms_settings


def _scheme(dice, *more_groups):
    codes, (rows, width) = dice.pick("fp8", "other", torch.int8, FP4), matrix_shape(dice)
    settings = {"shape": (rows, round_up(width, 2 if codes == FP4 else 1)), "codes": codes}
    if dice.chance(0.15):
        return settings | {"static": dice.pick(0.03, 0.5)}
    group = dice.pick("token", "token", "token", 8, 16, 32, 64, 128, 128, 256, *more_groups)
    rules = ["exact", "round_up", *(["round_down", "ceil", "even", "nearest"] if codes == FP4 else ["exact"])]
    rule = "exact" if group == "tensor" else dice.choice(rules)
    return settings | {"group": group, "rule": rule, "by_column": dice.chance(0.3)}


def quantize(dice):
    settings = _scheme(dice, "tensor", "tensor") | {"dtype": dice.floating()} | dice.placement()
    if dice.chance(0.25):
        factor = dice.randint(1, 3)
        settings["live"] = (dice.randint(-1, settings["shape"][0] // factor + 1), factor)
    return quantize_call, settings


def rms_norm_quantize(dice):
    settings = _scheme(dice) | {"norm": rms_settings(dice, dice.chance()), "normed": dice.chance()}
    if dice.chance(0.1):
        settings = {"shape": settings["shape"], "norm": settings["norm"], "codes": None, "normed": True}
    if dice.chance(0.3):
        settings |= {"second": dice.size(2 * settings["shape"][1]), "sliced": dice.chance()}
    return norm_quantize_call, settings


def gated_activation_quantize(dice):
    settings = {"dtype": dice.floating(), "options": activation_options(dice)}
    return activation_quantize_call, _scheme(dice) | settings | dice.placement()


def convert_fp8(dice):
    dtype = dice.pick(torch.float8_e4m3fn, torch.float8_e4m3fnuz)
    return convert_call, {"dtype": dtype, "shape": matrix_shape(dice), "offset": dice.pad()}


def shuffle_scales(dice):
    run = dice.sometimes(32, 64, 96, otherwise=0)
    rows, columns = round_up(dice.size(dice.limit(200, 3000)), run or 1), dice.size(dice.limit(30, 230))
    settings = {"shape": (rows, columns), "dtype": dice.pick(E8M0, torch.uint8), "pad": dice.pad()}
    if not run and dice.chance(0.3):
        settings["padded"] = (round_up(rows, 256), round_up(columns, 24))
    return shuffle_scales_call, settings | {"interleaved_rows": run}
