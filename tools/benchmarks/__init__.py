"""Benchmarks against real engines. Run one at a time, on an otherwise idle machine."""
