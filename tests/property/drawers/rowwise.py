"""Draws the norms and gated activations."""

from tenon._testing.activation import activation_call
from tenon._testing.norm import layer_norm_call, rms_norm_call


def matrix_shape(dice):
    rows, width = dice.sizes(dice.limit(12_000, 300_000), dice.limit(70, 5000), dice.limit(9000, 70_000))
    return dice.count(rows), width


def _shape(dice):
    rows, width = matrix_shape(dice)
    if dice.chance(0.6):
        return rows, width
    return (*dice.sizes(rows, *[rows] * dice.pick(0, 2, 2, 3)), width)


def _norm(dice, add):
    return {
        "dtype": dice.floating(),
        "add": add,
        "weight": dice.chance(0.8),
        "in_place": dice.pick(False, False, True, "crossed" if add else True),
        "std": dice.sometimes(1e-3, 300.0, otherwise=1.0),
        "eps": dice.pick(1e-6, 1e-5, 0.5),
        **dice.placement(),
    }


def rms_settings(dice, add):
    options = {"weight_offset": dice.sometimes(1.0, otherwise=0.0), "round_steps": dice.chance(0.3)}
    return _norm(dice, add) | options


def rms_norm(dice, add):
    return rms_norm_call, {"shape": _shape(dice)} | rms_settings(dice, add)


def layer_norm(dice, add):
    options = {"bias": dice.chance(0.7), "x_bias": dice.chance(0.3), "mean": dice.pick(0.0, 0.5, 100.0)}
    return layer_norm_call, {"shape": _shape(dice)} | _norm(dice, add) | options


def activation_options(dice):
    options = {
        "activation": dice.pick("silu", "gelu", "gelu_tanh", "swiglu", "situ"),
        "limit": dice.sometimes(0.5, 7.0, otherwise=0.0),
    }
    if options["activation"] == "situ":
        options |= {"beta": dice.pick(0.5, 1.0, 4.0), "linear_beta": dice.pick(0.0, 25.0)}
    return options


def gated_activation(dice):
    settings = {"shape": _shape(dice), "dtype": dice.floating(), "std": dice.pick(0.01, 3.0, 3.0, 10.0)}
    return activation_call, settings | dice.placement() | activation_options(dice)
