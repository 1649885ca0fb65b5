"""Gives the device functions that vLLM launches short names, with the library that each is from."""

import re

from tenon._census import kernel_name

# Namespaces and templates that say nothing of the kernel inside them.
_WRAPPER = re.compile(r"cutlass|flash|vllm|gemm|kernel|device_kernel|Kernel2?|enable_sm\w+|_GLOBAL__N\w+")
_OWNERS = {
    "Inductor": r"^triton_",
    "PyTorch": r"\bat::",
    "FlashKDA": r"flash_kda",
    "FlashMLA": r"flash_fwd_(splitkv_)?mla|\bsm\d+::|\bsmxx::",
    "FlashAttention": r"\bflash::|N5flash",
    "FlashInfer": r"flashinfer",
    "DeepGEMM": r"deep_gemm",
    "cuBLAS": r"^nvjet|cublas|xmma|gemv|cutlass_\d+_",
    "NCCL": r"^nccl",
    "CUTLASS": r"cutlass(::|\d+)device_kernel",
    "vLLM": r"vllm|marlin|machete",
}


def readable_name(function: str) -> str:
    function = function.replace("(anonymous namespace)::", "")
    names = _mangled_names(function) if function.startswith("_Z") else _names(function)
    if names[0].startswith("tenon::"):
        return kernel_name(function)
    leaves = [name.rpartition("::")[2] for name in names]
    name = next((leaf for leaf in leaves if not _WRAPPER.fullmatch(leaf)), leaves[0])
    name = re.sub(r"^(triton_.*)_\d+$", r"\1", name)  # Inductor numbers its copies of a kernel.
    owner = next((owner for owner, pattern in _OWNERS.items() if re.search(pattern, function)), None)
    return f"{owner}: {name}" if owner else name


def _names(function: str) -> list[str]:
    """Return the function's qualified name, and then those of its first template arguments."""
    function = re.sub(r"^(void|std::enable_if<.*?>::type) ", "", function)
    return [name.strip() for name in re.split(r"[,(>]", function, maxsplit=1)[0].split("<")]


def _mangled_names(function: str) -> list[str]:
    """The profiler leaves very long names mangled: each part is then its length and its text."""
    names, at = [], 0
    while match := re.compile(r"\d+").search(function, at):
        at = match.end() + int(match[0])
        names.append(function[match.end() : at])
    return names or [function]
