"""A shrunk plain function reads its Python objects as they are at each call."""

import dataclasses
import functools
import threading
import types

import jax.numpy as jnp
import numpy
import pytest
from shrinkable import assert_close, needs_shrink, normal

import hloscope

pytestmark = needs_shrink
X = normal(4)


class Model:
    def __init__(self, w):
        self.w, self.lock, self.itself = w, threading.Lock(), self

    def __call__(self, x):
        return x * self.w

    def forward(self, x):
        return x * self.w


class Slots:
    __slots__ = ("w",)

    def __init__(self, w):
        self.w = w


@dataclasses.dataclass(frozen=True)
class Frozen:
    model: Model


CALLS = {
    "argument": lambda model: (lambda model, x: x * model.w, model),
    "frozen": lambda model: (lambda outer, x: x * outer.model.w, Frozen(model)),
    "nested": lambda model: (lambda outer, x: x * outer.all["a"][0].w, types.SimpleNamespace(all={"a": [model]})),
    "method as argument": lambda model: (lambda forward, x: forward(x), model.forward),
    "method": lambda model: (model.forward,),
    "callable": lambda model: (model,),
    "partial": lambda model: (functools.partial(Model.forward, model),),
}


def unedited(function, *args):
    return hloscope.shrink(function, *args, budget="1GiB")


@pytest.mark.parametrize("call", CALLS)
def test_a_changed_object_is_read_again(call):
    model = Model(jnp.ones(4))
    function, *given = CALLS[call](model)
    shrunk = unedited(function, *given, X)
    assert_close(shrunk(*given, X), X)
    for w in (jnp.full(4, 2.0), 3.0, numpy.full(4, 4, "float32")):
        model.w = w
        assert_close(shrunk(*given, X), X * w)
    model.w[1] = 5
    assert_close(shrunk(*given, X), X * model.w)


def test_slots_are_read_again_and_an_unchanged_object_is_not_traced_again():
    traces, model = [], Slots(jnp.ones(4))
    shrunk = unedited(lambda model, x: traces.append(1) or x * model.w, model, X)
    shrunk(model, X)
    traces.clear()
    shrunk(model, X)
    assert traces == []
    model.w = model.w * 2
    assert_close(shrunk(model, X), 2 * X)


@pytest.mark.parametrize("entry", [hloscope.analyze, hloscope.shrink])
def test_a_function_that_stores_an_array_in_its_object_is_refused_and_the_object_is_whole(entry):
    def step(model, x):
        model.w = model.w - x
        return x

    model = Model(w := jnp.ones(4))
    with pytest.raises(hloscope.HloscopeError, match="stores an array in one of its arguments"):
        entry(step, model, X)
    assert model.w is w
