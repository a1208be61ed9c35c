"""The values that travel from a test to its report, and the settings that it is held to."""
