"""Measuring on a real GPU, through torch's allocator, CUDA events and NVML."""
