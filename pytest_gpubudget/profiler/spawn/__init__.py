"""`profiler.spawn`: running a function on several ranks, and measuring each."""
