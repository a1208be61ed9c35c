"""What CUDA would allocate for a run on the CPU. docs/prediction.md lists the rules."""
