"""The router's choices, as the backends get them."""

from typing import NamedTuple

import torch
from torch import Tensor


class Routing(NamedTuple):
    ids: Tensor
    weights: Tensor
    expert_map: Tensor | None = None

    def local_ids(self) -> Tensor:
        """The ids as indices into this rank's experts; out of range for a choice that isn't computed here."""
        if self.expert_map is None:
            return self.ids
        known = (self.ids >= 0) & (self.ids < len(self.expert_map))
        return torch.where(known, self.expert_map[self.ids * known], -1)
