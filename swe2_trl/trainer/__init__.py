"""The TRL subclasses, and what they need around the loss: calibration, scoring, guards and the run folder."""
