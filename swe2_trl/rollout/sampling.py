"""The distribution that turns are drawn from."""

from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)


@dataclass(frozen=True)
class Sampling:
    """Sampling settings in no engine's terms. `extra` holds the rest of TRL's `generation_kwargs`."""

    stop_token_ids: tuple[int, ...]
    stop_strings: tuple[str, ...] = ()
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    extra: dict[str, Any] = field(default_factory=dict)

    @property
    def needs_candidates(self) -> bool:
        """Whether the trainer must normalize over the same few tokens as the sampler, to get the same probability."""
        return self.top_k > 0

    def logprobs(self, logits: torch.Tensor, contexts: list[list[int]]) -> torch.Tensor:
        """Next-token log-probabilities, of shape (rows, vocabulary), in the order of steps that vLLM uses."""
        logits = logits.float()
        if self.repetition_penalty != 1.0:
            penalize = RepetitionPenaltyLogitsProcessor(self.repetition_penalty)
            seen = (torch.tensor([ids], device=logits.device) for ids in contexts)
            logits = torch.cat([penalize(ids, row[None]) for ids, row in zip(seen, logits, strict=True)])
        if self.temperature != 1.0:
            logits = logits / self.temperature
        if self.min_p > 0:
            logits = MinPLogitsWarper(self.min_p)(None, logits)
        if self.top_k > 0:
            logits = TopKLogitsWarper(self.top_k)(None, logits)
        if self.top_p < 1:
            logits = TopPLogitsWarper(self.top_p)(None, logits)
        return logits.log_softmax(-1)


def draw(logprobs: torch.Tensor, uniforms: list[float]) -> torch.Tensor:
    """One token for each row, by inverting its distribution at that row's own number in [0, 1).

    An episode's tokens therefore depend on its seed, and not on what shares its batch.
    """
    # In single precision, tokens rarer than 1e-7 would vanish from a running sum near 1.
    exact = logprobs.cpu() if logprobs.device.type == "mps" else logprobs
    cumulative = exact.exp().cumsum(-1, dtype=torch.float64)
    if not torch.isfinite(cumulative[:, -1]).all():
        raise FloatingPointError("The model's logits are NaN or infinite. Training has diverged, or fp16 overflowed.")
    targets = cumulative.new_tensor(uniforms)[:, None] * cumulative[:, -1:]
    return torch.searchsorted(cumulative, targets, right=True).to(logprobs.device)
