"""NVIDIA GPUs as devices. Running needs the driver and cuda-bindings, and nothing else."""

from firesteel.runtime.cuda.device import CudaDevice

__all__ = ["CudaDevice"]
