"""Causes, as pure functions of a measurement and its baseline."""
