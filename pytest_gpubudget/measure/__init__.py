"""From the steps of a test to a `Measurement`. Nothing here decides or renders."""
