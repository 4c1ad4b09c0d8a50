"""The speech benchmarks."""
