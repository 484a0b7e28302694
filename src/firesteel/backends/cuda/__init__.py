"""The back end for NVIDIA GPUs: each kernel of a plan becomes Triton source, and then a cubin."""
