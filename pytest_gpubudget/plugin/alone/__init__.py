"""A measured test starts as it would alone, whatever was run or collected before it."""
