"""What a buffer is for, and which layer of the model it belongs to."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

BREAKDOWNS = ("source", "scope", "region", "role", "layer")
"""The peak can be broken down by each of these."""


class Role(str, Enum):
    """Outputs list the roles in this order, and the values are their keys in JSON."""

    WEIGHTS = "weights"
    OPTIMIZER_STATE = "optimizer_state"
    GRADIENTS = "gradients"
    ACTIVATIONS = "activations"
    INPUTS = "inputs"
    OUTPUTS = "outputs"
    SCRATCH = "scratch"
    COMMUNICATION = "communication"
    CONSTANTS = "constants"


LayerPath = tuple[str, ...]
"""A path names the outermost layer first, and is empty for what belongs to no layer."""


@dataclass(frozen=True)
class Layer:
    """A node of the layer tree. `bytes` includes the children's, which come largest first."""

    name: str
    bytes: int
    children: tuple[Layer, ...] = ()

    @property
    def own_bytes(self) -> int:
        return self.bytes - sum(child.bytes for child in self.children)
