import pytest

from tests.epilogue import harness


@pytest.fixture(scope="session", params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return {"emulator": harness.emulator, "gpu": harness.gpu}[request.param]
