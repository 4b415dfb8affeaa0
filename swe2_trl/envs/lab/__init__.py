"""The lab: bug hunts whose best possible frontier is known exactly, so that a laptop can show the method work."""
