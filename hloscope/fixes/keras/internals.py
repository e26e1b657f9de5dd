"""Every use of Keras's private parts that the edits need."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import keras

from hloscope.model.errors import HloscopeError

try:
    from keras.src.backend.common.global_state import set_global_attribute
    from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
    from keras.src.backend.common.stateless_scope import get_stateless_scope
    from keras.src.backend.common.symbolic_scope import in_symbolic_scope
    from keras.src.models.functional import Functional
except ImportError as error:
    raise HloscopeError(f"the layers of Keras {keras.__version__} cannot be recomputed ({error}).") from error

__all__ = ["get_keras_mask", "get_stateless_scope", "in_symbolic_scope", "set_keras_mask"]

RUN_GRAPH = "_run_through_graph"
"""A functional model calls its layers in the method of this name."""
OWN_LOSSES = "_get_own_losses"
"""A layer lists the losses that it has added in the method of this name."""


def graph_of(layer: Any) -> Any | None:
    """Gives the functional model that calls the layer's parts, or None if the user's code calls them."""
    graph = layer._functional if isinstance(layer, keras.Sequential) else layer
    return graph if isinstance(graph, Functional) else None


def nodes_of(graph: Any) -> list[Any]:
    """Lists a functional model's calls in the order in which Keras runs them, which decides what each draws."""
    by_depth = graph._nodes_by_depth
    nodes = [node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth]]
    return [node for node in nodes if node.operation and not node.is_input]


def outputs_of(layer: Any) -> list[Any]:
    graph = graph_of(layer)
    return list(graph.outputs) if graph else []


def packed_outputs(graph: Any, outputs: list[Any]) -> Any:
    return keras.tree.pack_sequence_as(graph._outputs_struct, outputs)


def layers_in(layer: Any) -> list[Any]:
    """Lists the layer itself, and then the layers inside it at any depth."""
    return list(layer._flatten_layers())


def parts_of(layer: Any) -> list[Any]:
    return list(layer._layers)


def was_called(layer: Any) -> bool:
    return bool(layer._called)


@contextlib.contextmanager
def opened_scope(scope: Any | None) -> Iterator[None]:
    """Goes back to a stateless scope that is open already, or to none."""
    current = get_stateless_scope()
    set_global_attribute("stateless_scope", scope)
    try:
        yield
    finally:
        set_global_attribute("stateless_scope", current)


def storage_of(variable: Any) -> Any:
    """Gives the back end's own variable or array, whatever scope is open. It is None until it is initialised."""
    return variable._value


def assign_now(variable: Any, value: Any) -> None:
    variable._direct_assign(value)


def compiled_with(model: Any) -> list[Any]:
    """Lists the objects that `model.compile` replaces."""
    return [vars(model).get(name) for name in ("optimizer", "_compile_loss", "_compile_metrics", "_loss_tracker")]


def variables_of(optimizer: Any) -> list[Any]:
    """Lists the variables that the optimizer trains."""
    return list(optimizer._trainable_variables)
