"""The published benchmarks."""
