import contextlib
from pathlib import Path

import pytest

from tests import guard_pages

# The tests of what kernels compute. The runtime's own have runs that never end, or that race.
KERNELS = ("backends", "ops")
GRAPHS = ("cases", "importers/onnx", "lang", "passes", "quantize", "schedule", "test_random_graphs")


@pytest.fixture(autouse=True)
def between_guard_pages(request):
    """Heavy tests are left alone: some have whole models, and each run would copy the weights."""
    place = str(request.path.relative_to(Path(__file__).parent))
    with contextlib.ExitStack() as stack:
        if place.startswith(KERNELS + GRAPHS) and not request.node.get_closest_marker("heavy"):
            stack.enter_context(guard_pages.watching())
            if place.startswith(KERNELS):
                stack.enter_context(guard_pages.temporaries_apart())
        yield
