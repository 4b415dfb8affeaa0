"""The agent loop, which turns tasks into episodes, and the backends that sample for it."""
