"""Gathers what the decision rules need for one test, from the store or from fresh runs."""
