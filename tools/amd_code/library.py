"""Takes the kernels out of libtenon_hip.so."""

import dataclasses
import os
import re
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .listing import Kernel, parse_notes, short_name, split_functions

_BUNDLE = b"__CLANG_OFFLOAD_BUNDLE__"


class UnreadableError(Exception):
    """The tools, or what they should read, are not as expected."""


def _llvm(tool: str, *arguments: str) -> str:
    rocm = Path(os.environ.get("ROCM_PATH") or "/opt/rocm")
    places = [rocm / "llvm/bin" / tool, rocm / "lib/llvm/bin" / tool, f"{tool}-22", tool]
    program = next(filter(None, map(shutil.which, map(str, places))), None)
    if program is None:
        raise UnreadableError(f"found no {tool}; install LLVM 22, or name a ROCm in ROCM_PATH")
    result = subprocess.run([program, *arguments], capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise UnreadableError(f"{program} failed: {result.stderr.strip()}")
    return result.stdout


def _code_objects(image: bytes) -> Iterator[tuple[str, bytes]]:
    """Each source file left a bundle, which has an offset, a size and a name for each target."""
    for bundle in re.finditer(_BUNDLE, image):
        (count,), place = struct.unpack_from("<Q", image, bundle.end()), bundle.end() + 8
        for _ in range(count):
            offset, size, length = struct.unpack_from("<3Q", image, place)
            place += 24 + length
            if target := re.search(rb"gfx\w+", image[place - length : place]):
                yield target[0].decode(), image[bundle.start() + offset : bundle.start() + offset + size]


def read_kernels(path: Path) -> list[Kernel]:
    """Read the library, or one of the object files that it is linked from."""
    if not path.is_file():
        raise UnreadableError(f"{path} does not exist; `make amd` builds the library")
    kernels = []
    with tempfile.NamedTemporaryFile() as file:
        for target, code in _code_objects(path.read_bytes()):
            Path(file.name).write_bytes(code)
            found = parse_notes(_llvm("llvm-readelf", "--notes", file.name), target)
            functions = split_functions(_llvm("llvm-objdump", "-d", file.name))
            kernels += [dataclasses.replace(k, disassembly=functions[k.name]) for k in found]
    if not kernels:
        raise UnreadableError(f"found no AMD kernel in {path}")
    names = _llvm("llvm-cxxfilt", *(kernel.name for kernel in kernels)).splitlines()
    return [dataclasses.replace(k, name=short_name(name)) for k, name in zip(kernels, names, strict=True)]
