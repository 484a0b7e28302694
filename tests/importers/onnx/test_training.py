import numpy as np
import pytest

from firesteel import errors
from tests.onnx_models import compare, one_node, random, run


@pytest.mark.parametrize("operator", ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"])
def test_losses_check_every_label_that_is_not_ignored(operator):
    inputs = {"x": random(3, 4), "labels": np.int64([3, -100, 0]), "weights": abs(random(4))}
    model, _ = one_node(operator, inputs, free=inputs, ignore_index=-100)
    compare(model, inputs)
    for label in (4, -1):
        with pytest.raises(errors.DataError, match=str(label)):
            run(model, inputs | {"labels": np.int64([3, label, 0])})


def test_equal_scores_share_their_probability():
    inputs = {"x": np.float32([[5, 5, 5, -np.inf]]), "labels": np.int64([1])}
    assert run(*one_node("SoftmaxCrossEntropyLoss", inputs))[0] == pytest.approx(np.log(3))
