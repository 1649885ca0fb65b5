import pytest
import torch

import tenon


@pytest.fixture(params=sorted({backend.device_type for backend in tenon.backends() if backend.devices}))
def device(request):
    """Each type of device present, made PyTorch's default. The kernels have their own suite."""
    torch.manual_seed(0)
    with torch.device(request.param) as default:
        yield default
