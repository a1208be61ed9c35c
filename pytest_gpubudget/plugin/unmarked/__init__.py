"""With --gpu-budget-all: measuring tests that never asked for it, without false alarms."""
