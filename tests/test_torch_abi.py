"""The binding declares PyTorch's C functions itself. Those declarations must be PyTorch's own."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch

SOURCE = """
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/csrc/stable/c/shim.h>
#include <type_traits>
#include "torch/abi.h"
#define SAME(name, ...) static_assert(std::is_same_v<decltype(&::name), decltype(tenon::torch::Abi::name)>);
TENON_TORCH_FUNCTIONS(SAME)
SAME(aoti_torch_get_current_cuda_stream)
static_assert(std::is_same_v<StableIValue, tenon::torch::Value>);
static_assert(tenon::torch::kAbiVersion == TORCH_VERSION_2_11_0);
"""


def test_the_declarations_match_pytorchs_headers():
    if not (compiler := shutil.which("c++")):
        pytest.skip("there is no C++ compiler")
    folders = [Path(torch.__file__).parent / "include", Path(__file__).parents[1] / "src"]
    command = [
        compiler,
        "-std=c++20",
        "-fsyntax-only",
        "-DUSE_CUDA",
        *(f"-I{f}" for f in folders),
        "-xc++",
        "-",
    ]
    result = subprocess.run(command, input=SOURCE, text=True, capture_output=True, check=False)
    assert result.returncode == 0, result.stderr
