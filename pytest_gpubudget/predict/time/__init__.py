"""How long a card would take for the operators that are followed. See docs/gpu-time.md."""
