"""Environments and tools, under TRL's contract, and the tasks that ship with the package."""
