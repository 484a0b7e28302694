import numpy as np

import firesteel as fs
from firesteel import ops
from tests.graphs import assert_same, random


def test_operators_run_where_their_buffers_are(gpu):
    operator, b = ops.graph(lambda x, b: ops.relu(x + b)), random(8)
    for x in random(3, 8), random(5, 8):
        y = operator(fs.Buffer.from_array(x, gpu), b)
        assert y.device == gpu
        assert_same(y.numpy(), np.maximum(x + b, 0))
    workspace = fs.Buffer(operator.workspace_size(x, b, device=gpu), "uint8", gpu)
    operator.execute(y, b, out=y, workspace=workspace, stream=fs.Stream()).result()
    assert_same(y.numpy(), np.maximum(np.maximum(x + b, 0) + b, 0))
    ops.engine_cache().clear()
