"""Triton's kernels without a GPU. They allocate nothing, so only their values are at stake."""
