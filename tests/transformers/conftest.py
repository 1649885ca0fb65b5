"""Runs each test that takes `device` on the CPU and on the GPU, or where `--backend` says."""

import gc

import pytest
import torch

import tenon
from tests.transformers.recording import Recording


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        named = metafunc.config.getoption("backend")
        types = {b.device_type for b in tenon.backends() if b.devices and (not named or b.name in named)}
        metafunc.parametrize("device", sorted(types), indirect=True)


@pytest.fixture
def device(request):
    torch.manual_seed(0)
    with torch.no_grad():
        yield torch.device(request.param)


@pytest.fixture
def no_collector():
    """So that nothing may wait for the garbage collector to be freed."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def captures(device, monkeypatch):
    """Decode by graph on any device. The list gets the batch size of each capture."""
    from tenon.transformers import _graphs

    batches, real_capture = [], _graphs.capture

    def capture(work, device):
        if device.type == "cuda":
            replay, outputs = real_capture(work, device)
        else:
            with Recording() as recording:
                outputs = work()
            replay = recording.replay
        batches.append(len(outputs[0]))
        return replay, outputs

    monkeypatch.setattr(_graphs, "capture", capture)
    if device.type == "cpu":
        monkeypatch.setattr(_graphs, "usable", lambda _: not tenon._control.is_steered())
    return batches


@pytest.fixture(scope="session")
def smollm2():
    """The folder of SmolLM2's real weights, downloaded if need be."""
    from huggingface_hub import snapshot_download

    from tenon._testing.text import SMOLLM2

    try:
        return snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    except Exception as error:  # The Hub's client passes on the errors of its HTTP library too.
        pytest.skip(f"{SMOLLM2} is not cached and cannot be downloaded ({type(error).__name__})")
