"""The decision rules: a measurement, its settings and a baseline go in, and a check comes out."""
