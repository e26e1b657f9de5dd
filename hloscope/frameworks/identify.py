"""Tells which of the frameworks that hloscope knows made a module.

A new framework is a subclass of `Framework`, listed here. Each remedy then needs words under its name. A library is
recognised in `libraries.py`, and a remedy may have words under its name. One that compiles functions in its own way, as
NNX and Equinox do, gets a small file in `runtime/jax/`.
"""

from __future__ import annotations

from hloscope.frameworks.base import Framework
from hloscope.frameworks.jax import Jax
from hloscope.frameworks.tensorflow import TensorFlow
from hloscope.model.hlo import Module

FRAMEWORKS: tuple[Framework, ...] = (TensorFlow(), Jax())
UNKNOWN = Framework()


def identify(module: Module | None) -> Framework:
    return next((framework for framework in FRAMEWORKS if module and framework.made(module)), UNKNOWN)


def framework_named(name: str | None) -> Framework:
    return next((framework for framework in FRAMEWORKS if framework.name == name), UNKNOWN)


def framework_mentioned_in(text: str) -> Framework:
    return next((each for each in FRAMEWORKS if any(word in text for word in each.telltales)), UNKNOWN)
