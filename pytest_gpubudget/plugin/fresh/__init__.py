"""Running a test again in fresh processes, from pytest's side."""
