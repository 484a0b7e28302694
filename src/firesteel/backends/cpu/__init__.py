"""The CPU back end: kernels in our own language, compiled by LLVM."""
