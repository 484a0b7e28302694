import pytest

from tests.custom import bodies


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    return bodies.compile_library(tmp_path_factory.mktemp("library"))


@pytest.fixture
def with_body(library):
    choices = {
        "ops": {"ops": bodies.with_ops},
        "kernel": {"kernel": bodies.with_kernel},
        "library": {"library": library, "symbol": "power_difference"},
        "numpy": {"numpy": bodies.with_numpy},
    }

    def make(*kinds, **more):
        return bodies.operator(**{k: v for kind in kinds for k, v in choices[kind].items()} | more)

    return make
