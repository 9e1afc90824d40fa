"""Run several methods on the same labels, and say which is best. `compare` is the way in."""
