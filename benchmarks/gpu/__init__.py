"""The GPU path: `python -m benchmarks.gpu`. It needs only a bundle and the runtime dependencies."""
