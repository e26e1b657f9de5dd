"""The driver's figure, accounted for. The plan is an H100's, and the context is the 618 MiB seen on that card."""

import pytest
from picklable import with_reading
from samples import EXPECTED, MIB

import hloscope
from hloscope.analysis.footprint import limit_setting
from hloscope.frameworks.pool import Pool

PLAN_BYTES = EXPECTED["gpu_fusion_fan_in"]["allocated_bytes"]


@pytest.fixture
def analyse(copy_of):
    folder = copy_of("gpu_fusion_fan_in")
    return lambda **changes: hloscope.load(with_reading(folder, **changes))


def test_a_preallocated_pool_explains_the_gap(analyse):
    analysis = analyse()
    found = analysis.footprint
    assert (found.context_bytes, found.plan_bytes, found.other_arrays_bytes) == (618 * MIB, PLAN_BYTES, 0)
    assert found.unused_bytes == 60810 * MIB - PLAN_BYTES and found.is_preallocated
    assert found.workspace_bytes // MIB == 32
    # 912 MiB, 10% more and 256 MiB make 1,259 MiB, which is 1.54% of the card.
    assert found.setting == "XLA_CLIENT_MEM_FRACTION=0.016"
    assert "nvidia-smi showed 60.0 GiB" in repr(analysis)


def test_arrays_beyond_arguments_and_outputs_are_counted_and_given_room(analyse):
    kinds = analyse().allocated_by_kind
    found = analyse(in_use_bytes=kinds["argument"] + kinds["output"] + 8000 * MIB).footprint
    assert found.other_arrays_bytes == 8000 * MIB
    assert found.context_bytes + found.unused_bytes + found.other_arrays_bytes + found.plan_bytes == 61428 * MIB
    assert found.setting == "XLA_CLIENT_MEM_FRACTION=0.124"  # 10,059 of 81,559 MiB


@pytest.mark.parametrize(
    ("pool_mib", "limit_mib", "is_preallocated"),
    [(31000, 60810, True), (30000, 60810, False), (2500, 2500, True), (2400, 2400, False)],
)
def test_preallocated_means_most_of_the_limit_and_mostly_unused(analyse, pool_mib, limit_mib, is_preallocated):
    analysis = analyse(pool_bytes=pool_mib * MIB, driver_bytes=(pool_mib + 618) * MIB, limit_bytes=limit_mib * MIB)
    assert analysis.footprint.is_preallocated is is_preallocated


def test_a_hidden_pool_leaves_the_context_unknown(analyse):
    found = analyse(pool_bytes=None, limit_bytes=None).footprint
    assert (found.context_bytes, found.unused_bytes) == (None, 61428 * MIB - PLAN_BYTES)


def test_a_pool_too_small_for_the_plan_shows_the_shortfall(analyse):
    assert analyse(pool_bytes=500 * MIB, driver_bytes=1118 * MIB).footprint.unused_bytes == 500 * MIB - PLAN_BYTES


def test_settings():
    assert "memory_limit=1356)" in limit_setting(1000 * MIB, None, "tensorflow", Pool())
    assert limit_setting(1000 * MIB, 1100 * MIB, "jax", Pool("0.10.0")).endswith("=0.980")
    unknown = limit_setting(1000 * MIB, None, None, Pool())
    assert "1,356 MiB divided by" in unknown and "memory_limit=1356" in unknown
