"""The method as pure functions: no TRL, no torch, no I/O."""
