"""The pytest processes of one torchrun: their messages, their fresh runs, and hangs."""
