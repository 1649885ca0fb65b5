"""How an expert's gate and up rows are ordered."""

import enum


class GateMode(enum.StrEnum):
    SEPARATED = "separated"
    INTERLEAVE = "interleave"
