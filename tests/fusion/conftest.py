import pytest
import torch
from torch._inductor import config

from tests.fusion.harness import Compiler


@pytest.fixture
def compiler(target):
    """PyTorch's caches on disk would hide a graph from the pass."""
    torch.compiler.reset()
    with torch._functorch.config.patch(enable_autograd_cache=False), torch.no_grad():
        yield Compiler(target)


@pytest.fixture(params=[True, False], ids=["v2", "v1"])
def both_wrappers(request):
    """PyTorch wraps a mutating call in `auto_functionalized_v2`, and vLLM asks for the first version."""
    with config.patch(enable_auto_functionalized_v2=request.param):
        yield
