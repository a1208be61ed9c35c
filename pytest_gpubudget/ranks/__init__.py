"""Tests that run on several ranks: started by `profiler.spawn`, or each by torchrun."""
