"""Running a test again in fresh processes: `pool` starts workers, `server` is their inside."""
