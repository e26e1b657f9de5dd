"""TPU targets, with a stand-in for libtpu. benchmarks/tpu.py checks plans with the real one."""

import os
import sys
from types import SimpleNamespace

import pytest

from hloscope import HloscopeError
from hloscope.runtime.targets import tpu
from hloscope.runtime.targets.names import target_named

topologies = pytest.importorskip("jax.experimental.topologies")


@pytest.fixture(autouse=True)
def without_libtpu(monkeypatch):
    """Hides an installed libtpu, and gives each test an environment of its own."""
    monkeypatch.setitem(sys.modules, "libtpu", None)
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if "TPU_" not in k})
    yield
    tpu._chips.cache_clear()


def test_a_missing_libtpu_names_the_extra():
    with pytest.raises(HloscopeError, match=r'tpu-v5e-8 needs .* pip install "\.\[tpu\]"'):
        tpu.devices_of(target_named("tpu-v5e-8"))


@pytest.fixture
def environments_at_load(monkeypatch, tmp_path):
    """Installs a libtpu that JAX cannot load, and collects the environment each time JAX asks for its library."""
    library, seen = tmp_path / "libtpu.so", []
    library.write_text("not a library")

    def get_library_path():
        seen.append(dict(os.environ))
        return str(library)

    monkeypatch.setitem(sys.modules, "libtpu", SimpleNamespace(get_library_path=get_library_path))
    return seen


def test_a_libtpu_that_does_not_load_names_the_extra_and_the_cause(environments_at_load):
    with pytest.raises(HloscopeError, match=r'pip install "\.\[tpu\]".*libtpu\.so'):
        tpu.devices_of(target_named("tpu-v4"))


def test_the_metadata_query_the_lock_and_the_logs_are_off_before_libtpu_loads(environments_at_load):
    os.environ["TPU_SKIP_MDS_QUERY"] = "0"
    with pytest.raises(HloscopeError):
        tpu.devices_of(target_named("tpu-v6e-4"))
    wanted = {"TPU_SKIP_MDS_QUERY": "1", "ALLOW_MULTIPLE_LIBTPU_LOAD": "1", "TPU_LOG_DIR": "disabled"}
    assert wanted.items() <= environments_at_load[0].items()
    assert (wanted | {"JAX_PLATFORMS": "cpu"}).items() <= tpu.ENVIRONMENT.items()


@pytest.mark.parametrize(
    ("name", "topology", "host", "chip"),
    [
        ("tpu-v5e", "v5e:1x1", (1, 1, 1), "default"),
        ("tpu-v5e-2", "v5e:2x1", (2, 1, 1), "default"),
        ("tpu-v5e-8", "v5e:2x4", (2, 2, 1), "default"),
        ("tpu-v6e-256", "v6e:16x16", (2, 2, 1), "default"),
        ("tpu-v4", "v4:1x1x1", (1, 1, 1), "megacore"),
        ("tpu-v4-16", "v4:2x2x4", (2, 2, 1), "megacore"),
        ("tpu-v5p-4", "v5p:2x2x1", (2, 2, 1), "default"),
        ("tpu7x", "tpu7x:1x1x1", (1, 1, 1), "default"),
        ("tpu7x-8", "tpu7x:2x2x1", (2, 2, 1), "default"),
        ("tpu-7x-32", "tpu7x:2x2x4", (2, 2, 1), "default"),
    ],
)
def test_a_name_asks_for_its_slice(monkeypatch, name, topology, host, chip):
    monkeypatch.setattr(topologies, "get_topology_desc", lambda *a, **k: SimpleNamespace(devices=[(a, k)]))
    assert tpu.devices_of(target_named(name)) == [
        ((topology, "tpu"), {"chips_per_host_bounds": host, "chip_config_name": chip})
    ]


def test_a_slice_has_the_same_devices_each_time(monkeypatch):
    monkeypatch.setattr(topologies, "get_topology_desc", lambda *a, **k: SimpleNamespace(devices=[object()]))
    assert tpu.devices_of(target_named("tpu-v5e")) == tpu.devices_of(target_named("tpu-v5e-1"))


@pytest.mark.parametrize(("name", "reason"), [("tpu-v5e-6", "power of two"), ("tpu-v5e-512", "pod has 256 chips")])
def test_a_count_without_a_topology_is_refused(name, reason):
    with pytest.raises(HloscopeError, match=reason):
        tpu.devices_of(target_named(name))
