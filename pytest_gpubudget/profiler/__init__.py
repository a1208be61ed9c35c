"""What a test calls: the `profiler` fixture and its results."""
