"""The decision rules: measurement + settings + baseline -> checks. Pure functions."""
