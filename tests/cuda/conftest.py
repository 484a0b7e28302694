import pytest

import firesteel as fs
from tests.cuda import simulator


@pytest.fixture(
    params=[
        pytest.param("simulated", marks=pytest.mark.heavy),
        pytest.param("real", marks=pytest.mark.gpu),
    ]
)
def gpu(request):
    """Each test that takes this runs under Triton's interpreter, and again on hardware."""
    if request.param == "real":
        if simulator.is_loaded():
            pytest.skip("this process has already loaded the mock driver")
        yield fs.Device("cuda")
    else:
        with simulator.simulated():
            yield fs.Device("cuda")


@pytest.fixture
def is_real(gpu):
    return not simulator.is_loaded()
