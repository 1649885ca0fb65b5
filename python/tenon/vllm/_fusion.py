"""Gives `tenon.fusion`'s pass to vLLM's compiler."""

from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.config import CompilationMode, VllmConfig
from vllm.platforms import current_platform

from tenon.fusion import FusionPass
from tenon.vllm._support import require


class TenonFusionPass(FusionPass, InductorPass):
    """vLLM's pass manager takes only its own kind of pass."""


def take(config: VllmConfig) -> str:
    compilation = config.compilation_config
    require(compilation.mode != CompilationMode.NONE, "the model is not compiled")
    require(compilation.backend == "inductor", "the compiler is not Inductor")
    present = compilation.inductor_compile_config.setdefault(current_platform.pass_key, TenonFusionPass())
    require(isinstance(present, FusionPass), f"{current_platform.pass_key} is taken")
    return "FusionPass"
