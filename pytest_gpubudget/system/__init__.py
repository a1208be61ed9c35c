"""The operating system: clocks, files, locks, processes and git. Nothing here knows of torch."""
