"""Works out how much of a GPU JAX's pool may take, which depends on jaxlib's version and on the user's settings.

Up to 0.12.0 the limit is a fraction of the card, 75% by default. From 0.12.1 that is only where the pool starts, and it
may grow to the whole card. There a fraction is a cap, and only the default allocator grows, if it preallocates.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from hloscope.model.errors import HloscopeError
from hloscope.model.units import MIB

FRACTION, OLD_FRACTION = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
"""These are two names of one variable. JAX raises if both are set."""
POLICY = "--xla_gpu_memory_fraction_policy"
"""This flag overrules the variable."""
_ALLOCATOR, _PREALLOCATE = "XLA_PYTHON_CLIENT_ALLOCATOR", "XLA_PYTHON_CLIENT_PREALLOCATE"
_UNIFIED = "TF_FORCE_UNIFIED_MEMORY"
_SPATIAL = "--xla_gpu_enable_allocator_spatial_partitioning"
_USER_BUFFERS = "--xla_gpu_enable_nccl_user_buffers_in_default_space"
_RENAMED_IN, _GROWS_FROM = (0, 4, 33), (0, 12, 1)
"""These are the first releases that read the new name, withdrawn ones aside, and whose pool grows."""
_DEFAULT_FRACTION = 0.75
_PAGE_BYTES = 2 * MIB
_ON = ("true", "True", "1")
_OFF = ("false", "False", "0")


@dataclass(frozen=True)
class Pool:
    jax_version: str | None = None
    settings: Mapping[str, str] | None = None
    """These are the process's variables and XLA flags by name, or None if they are unknown, as for a log."""

    @property
    def can_grow(self) -> bool | None:
        """Tells whether this version's pool grows unless a setting stops it. An unknown version gives None."""
        return self._is_at_least(_GROWS_FROM)

    @property
    def takes_whole_card(self) -> bool | None:
        """Tells whether the pool may take the whole card, or gives None if the version or the settings are unknown."""
        if self.can_grow is None or self.settings is None:
            return None
        try:
            return self._shares()[1] >= 1
        except HloscopeError:
            return None

    @property
    def variable(self) -> str | None:
        """Names the fraction that the user has set, or else the one for the version, if that is known."""
        is_renamed = self._is_at_least(_RENAMED_IN)
        if self._set(OLD_FRACTION) or is_renamed is False:
            return OLD_FRACTION
        return FRACTION if is_renamed or self._set(FRACTION) else None

    @property
    def obstacles_to_growth(self) -> list[str]:
        """Lists the user's settings that keep the pool at the size that it starts with."""
        stops = {
            _ALLOCATOR: self._allocator not in ("default", "bfc"),
            _PREALLOCATE: self._set(_PREALLOCATE) in _OFF,
            _SPATIAL: self._set(_SPATIAL) in _OFF,
            _USER_BUFFERS: self._set(_USER_BUFFERS) in _ON,
        }
        return [name for name, is_stopping in stops.items() if is_stopping]

    def fraction_advice(self, value: str | None = None) -> str:
        """Words the setting that sizes the pool, with its value if one is given. An unknown version gets both names."""
        name = POLICY if self._policy else self.variable
        setting = f"{name or FRACTION}={value}" if value else name or FRACTION
        if name:
            return f"{setting} in XLA_FLAGS" if self._policy else setting
        return f"{setting} (named {OLD_FRACTION} before JAX {'.'.join(map(str, _RENAMED_IN))}; never set both)"

    def limit_bytes(self, card_bytes: int) -> int:
        """XLA rounds a fixed pool up to whole pages, and the cap of a growing one down."""
        start, cap = self._shares()
        rounded = math.ceil if start == cap != 1 else math.floor
        return rounded(card_bytes * cap / _PAGE_BYTES) * _PAGE_BYTES

    def _shares(self) -> tuple[float, float]:
        """Gives the shares of the card that the pool starts with, and that it may reach."""
        if self._allocator in ("platform", "address"):  # these have no pool, and ask the driver for each array
            return 1, 1
        start, cap = self._requested()
        if self._set(_UNIFIED).lower() in _ON:  # the host's memory backs what the card lacks
            return max(start, 1), max(start, 1)
        return min(start, 1), min(start if self.obstacles_to_growth else cap, 1)

    def _requested(self) -> tuple[float, float]:
        if self._set(FRACTION) and self._set(OLD_FRACTION):
            raise HloscopeError(f"{FRACTION} and {OLD_FRACTION} are both set, which JAX refuses. Unset the second.")
        if policy := self._policy:  # 0.9, 0.75+ or 0.75-0.85
            start, _, cap = re.sub(r"\+$", "-1", policy).partition("-")
            return _share(POLICY, start), _share(POLICY, cap or start)
        if self.variable and (value := self._set(self.variable)):
            return _share(self.variable, value), _share(self.variable, value)
        return _DEFAULT_FRACTION, 1 if self.can_grow else _DEFAULT_FRACTION

    @property
    def _allocator(self) -> str:
        return self._set(_ALLOCATOR).lower() or "default"

    @property
    def _policy(self) -> str:
        return self._set(POLICY) if self.can_grow and self._allocator in ("default", "bfc") else ""

    def _set(self, name: str) -> str:
        return (self.settings or {}).get(name, "")

    def _is_at_least(self, release: tuple[int, int, int]) -> bool | None:
        found = re.match(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})", self.jax_version or "")
        return tuple(map(int, found.groups())) >= release if found else None


def _share(name: str, text: str) -> float:
    try:
        share = float(text)
    except ValueError:
        share = math.nan
    if not 0 < share < math.inf:
        raise HloscopeError(f"{name} has {text!r}, but it must be a share of the GPU's memory, such as 0.9.")
    return share
