"""Operators that torch puts together from other parts on CUDA than on the CPU."""
