"""CUDA graphs on the predicted device."""
