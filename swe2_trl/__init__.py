"""Train every reasoning-effort level in one RL run, on TRL and vLLM."""

__version__ = "0.1.0"
