"""Turns a private name that is gone into an error that says which feature is lost."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import jax

from hloscope.model.errors import HloscopeError


@contextlib.contextmanager
def needed_for(feature: str, advice: str = "Use another version of JAX.") -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError, KeyError) as error:
        raise HloscopeError(
            f"{feature} does not work with JAX {jax.__version__}, which lacks a private name ({error}). {advice}"
        ) from None
