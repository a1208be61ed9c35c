"""Measuring a script that knows nothing of this package, in a Python of its own."""
