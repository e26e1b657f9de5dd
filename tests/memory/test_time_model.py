"""What a GPU's kernel costs beside its memory traffic. The programs are compiled here, and timed as for an H100."""

import pytest

import hloscope
from hloscope.memory.time_model import Arithmetic, TimeModel, kernel_seconds
from hloscope.model.devices import device_named

jax = pytest.importorskip("jax")
H100 = device_named("h100")


def seconds(function, entries):
    analysis = hloscope.analyze(function, jax.ShapeDtypeStruct((entries,), "float32"))
    return TimeModel(analysis._explanation.timeline, H100).total_seconds


def heavy(x):
    for factor in range(2, 42):
        x = abs(x - factor)
    return x


def test_a_long_fusion_is_slow_even_on_a_few_entries():
    assert seconds(heavy, 8) > 3 * seconds(abs, 8)


def test_an_op_under_a_slice_is_computed_only_for_that_slice():
    whole, light = seconds(heavy, 1 << 26), seconds(abs, 1 << 26)
    assert whole > 5 * light
    assert seconds(lambda x: heavy(x)[: 1 << 22], 1 << 26) < whole / 8


def test_arithmetic_hides_behind_memory_traffic_until_it_takes_longer():
    traffic, little, much = (kernel_seconds(H100, 0, 8e9, Arithmetic(0, ops * 1e9)) for ops in (0, 2, 40))
    assert traffic == little < much / 4


@pytest.mark.parametrize("name", ["cpu", "tpu-v5e"])
def test_figures_that_were_fitted_on_a_gpu_are_not_used_elsewhere(name):
    device = device_named(name)
    assert kernel_seconds(device, 0, 1e6, Arithmetic(100, 1e12)) == kernel_seconds(device, 0, 1e6)
