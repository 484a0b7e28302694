"""Benchmarks against other runtimes. Run them from the repository root."""
