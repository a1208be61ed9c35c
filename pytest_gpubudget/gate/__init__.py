"""From measurements to checks. `judge` is the way in."""
