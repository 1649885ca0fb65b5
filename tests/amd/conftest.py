import pytest

from tenon import _library


@pytest.fixture
def hip_library():
    places = (_library.DIRECTORY, _library.DIRECTORY.parent / "amd/lib")
    found = next((path for place in places if (path := place / "libtenon_hip.so").is_file()), None)
    return found or pytest.skip("libtenon_hip.so is not built; `make amd` builds it")
