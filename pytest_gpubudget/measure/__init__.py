"""Readings from a device and from the host. Nothing here decides or renders."""
