"""vLLM's own fusions, which find only vLLM's own layers. Tenon leaves them the layers that they look for."""

from vllm.config import CompilationMode, VllmConfig
from vllm.platforms import current_platform

from tenon.fusion import FusionPass
from tenon.vllm._support import Site, kernel_of, require


def is_on(name: str, config: VllmConfig) -> bool:
    compilation = config.compilation_config
    # Models that are not compiled fuse the all-reduce by hand, where the pass would.
    runs = compilation.mode == CompilationMode.VLLM_COMPILE or name == "fuse_allreduce_rms"
    return runs and bool(getattr(compilation.pass_config, name, False))


def has_fusion_pass(config: VllmConfig) -> bool:
    passes = config.compilation_config.inductor_compile_config
    return isinstance(passes.get(current_platform.pass_key), FusionPass)


def require_off(config: VllmConfig, *names: str) -> None:
    for name in names:
        require(not is_on(name, config), f"kept for vLLM's {name} pass")


def require_no_stock_quantiser(site: Site) -> None:
    """vLLM folds a norm or an activation into its own quantiser, by its compiler or by hand."""
    compiled = site.config.compilation_config.mode != CompilationMode.NONE
    for layer in site.quantised_layers:
        if hasattr(layer, "tenon_kernel"):
            continue
        by_hand = getattr(layer, "_input_quant_key", None) is not None
        fuses = by_hand or (compiled and hasattr(kernel_of(layer), "quant_fp8"))
        require(not fuses, "kept for vLLM to fuse with its quantisers")
