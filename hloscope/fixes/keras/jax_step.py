"""Traces and runs a whole training step on JAX. `tensorflow_step` has the same functions."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import source_info_util

from hloscope.fixes.keras.internals import variables_of
from hloscope.model.targets import Target
from hloscope.runtime.keras_step import KerasSubject

APPLY = "stateless_apply"
"""Every update goes through the optimizer's method of this name."""
# custom_call_target="xla_ffi_python_cpu_callback"
_CALLBACK = re.compile(r'custom_call_target="\w*callback')


def name_scope(around: str, name: str) -> str:
    """Gives the scope of the layer that is being called, where `around` is that of its caller.

    `stateless_call` opens no scope for its layer. JAX's stack starts afresh in a loop, so only its end is read.
    """
    is_open = str(source_info_util.current_name_stack()).rstrip(")").endswith(name)
    return "/".join(filter(None, (around, name))) if is_open else around


def trace(step: Any, target: Target | None, restart: Callable[[], None]) -> list[tuple[str, str]]:
    """Traces the step. It lists no side effects, since on JAX they show when the region around them is traced."""
    step.lower_for(target)
    return []


def gradients_in(
    optimizer: Any, optimizer_variables: Any, grads: Any, trainable_variables: Any
) -> list[tuple[Any, Any]]:
    return list(zip(variables_of(optimizer), grads, strict=True))


@contextlib.contextmanager
def runnable(
    subject: KerasSubject, step: Any, function: Callable[..., Any]
) -> Iterator[tuple[Callable[[], Callable[[], Any]], int]]:
    """Gives a function that prepares a run and returns it, and the number of callbacks in the compiled step.

    Each run starts from the model's state, and gives logs, gradients, and each variable with its new value.
    """
    arguments = jax.device_put(step.args)
    compiled = jax.jit(function).lower(*arguments).compile()
    variables = [variable for group in subject.state() for variable in group]

    def run() -> Any:
        (logs, state), gradients = jax.block_until_ready(compiled(*arguments))
        return logs, gradients, list(zip(variables, jax.tree.leaves(state), strict=True))

    yield (lambda: run), len(_CALLBACK.findall(compiled.as_text()))


@contextlib.contextmanager
def retraced(model: Any) -> Iterator[None]:
    """A jitted function of the user's keeps its trace of the model, from before the block or from inside it."""
    jax.clear_caches()
    try:
        yield
    finally:
        jax.clear_caches()
