import pytest

from tests.kernels.backends import Emulator, Gpu


@pytest.fixture(scope="session", params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request):
    return Emulator() if request.param == "emulator" else Gpu()
