"""Arithmetic on samples. Nothing here knows of devices, runners or output."""
