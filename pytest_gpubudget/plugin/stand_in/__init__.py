"""Deciding which tests are shown the predicted GPU, and keeping the others unaffected."""
