"""A GPU for code to find and to name, on a machine that has none."""
