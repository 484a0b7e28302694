"""Graph to graph, for any device: the precisions that a build may ask for."""

from firesteel.quantize.calibration import Calibrator
from firesteel.quantize.layers import PRECISIONS
from firesteel.quantize.methods import Observed
from firesteel.quantize.scheme import Scheme, Target, prepare

__all__ = ["PRECISIONS", "Calibrator", "Observed", "Scheme", "Target", "prepare"]
