"""Watching operators and storages: what is alive, where it came from, and what work was done."""
