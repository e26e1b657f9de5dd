"""The pool's limit, and the advice about it, follow the user's JAX and settings."""

import json
import re
import shutil
import sys

import pytest
from samples import SAMPLES

import hloscope
from hloscope.analysis.failures.advice import remedy_for
from hloscope.frameworks.pool import Pool
from hloscope.model.log import Incident
from hloscope.model.record import Record
from hloscope.parse.target import gpu_spec_fields
from hloscope.runtime.agent.flags import pool_settings
from hloscope.runtime.script.environment import pool_here
from hloscope.runtime.targets.names import as_run, target_named

NEW, OLD = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"


@pytest.mark.parametrize(
    "version, names", [("0.4.31", [OLD]), ("0.4.33", [NEW]), ("0.10.2.dev20260101", [NEW]), ("", [NEW, OLD])]
)
def test_fit_follows_the_recorded_version(tmp_path, version, names):
    dump = shutil.copytree(SAMPLES / "gpu_cond_residuals", tmp_path / "dump")
    record = {"format": 1, "runs": [{"folder": ".", "versions": {"jax": version}}]}
    (dump / "hloscope.json").write_text(json.dumps(record))
    assert re.findall(r"XLA_\w+", hloscope.fit(dump, budget="2 GB").memory_limit_setting) == names


def test_a_log_has_no_version_and_gets_both_names():
    log = "RESOURCE_EXHAUSTED: Failed to load in-memory CUBIN: CUDA_ERROR_OUT_OF_MEMORY: out of memory"
    remedy = hloscope.read_log(log).failures[0].remedy
    assert re.findall(r"XLA_\w+", remedy) == [NEW, OLD] and "never set both" in remedy


CARD = 100 << 30
POLICY = "--xla_gpu_memory_fraction_policy"
ALLOCATOR, PREALLOCATE = "XLA_PYTHON_CLIENT_ALLOCATOR", "XLA_PYTHON_CLIENT_PREALLOCATE"


@pytest.mark.parametrize(
    "environment, before, since",
    [
        ({}, 75, 100),
        ({NEW: "0.5"}, 50, 50),
        ({OLD: ".9", NEW: ""}, 90, 90),
        ({NEW: "2"}, 100, 100),
        ({NEW: "2", "TF_FORCE_UNIFIED_MEMORY": "true"}, 200, 200),
        ({PREALLOCATE: "false"}, 75, 75),
        ({PREALLOCATE: "true", ALLOCATOR: "BFC"}, 75, 100),
        ({ALLOCATOR: "cuda_async"}, 75, 75),
        ({ALLOCATOR: "platform", NEW: "0.5"}, 100, 100),
        ({"XLA_FLAGS": f"{POLICY}=0.5-0.85", NEW: "0.25"}, 25, 85),
        ({"XLA_FLAGS": f"{POLICY}='0.5+'"}, 75, 100),
        ({"XLA_FLAGS": f"{POLICY}=0.5+", PREALLOCATE: "0"}, 75, 50),
        ({"XLA_FLAGS": "--xla_gpu_enable_allocator_spatial_partitioning=false"}, 75, 75),
        ({"XLA_FLAGS": "--xla_gpu_enable_nccl_user_buffers_in_default_space"}, 75, 75),
    ],
)
def test_the_limit_follows_the_version_and_the_settings(environment, before, since):
    limits = [Pool(version, pool_settings(environment)).limit_bytes(CARD) for version in ("0.12.0", "0.12.1")]
    assert limits == pytest.approx([before << 30, since << 30], abs=2 << 20)


def test_the_version_that_grows_is_the_one_whose_jaxlib_asks_for_it(monkeypatch):
    from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

    monkeypatch.delenv(NEW, raising=False)
    monkeypatch.delenv(OLD, raising=False)
    assert pool_here().can_grow == (generate_pjrt_gpu_plugin_options().get("memory_fraction_policy") == "0.75+")


def test_both_names_at_once_are_refused_as_jax_refuses_them():
    with pytest.raises(hloscope.HloscopeError, match="both set"):
        Pool("0.10.2", {NEW: "0.5", OLD: "0.5"}).limit_bytes(CARD)


@pytest.mark.parametrize(
    "version, settings, gib", [("0.11.2", {}, 59), ("0.12.1", {}, 79), ("0.12.1", {OLD: "0.5"}, 39)]
)
def test_a_dump_is_planned_with_the_pool_of_its_own_process(version, settings, gib):
    target = as_run(target_named("h100"), Record(versions={"jax": version}, pool_settings=settings))
    assert target.pool_bytes >> 30 == gib
    assert gpu_spec_fields(target.spec) == gpu_spec_fields(target_named("h100").spec) | {
        "device_memory_size": target.pool_bytes * 100 // 80
    }


@pytest.mark.slow
def test_a_setting_that_the_script_makes_is_recorded_and_advice_keeps_its_name(cli, tmp_path):
    script = f"import os, jax; os.environ['{OLD}'] = '0.9'; jax.jit(lambda x: x @ x + 1)(jax.numpy.ones((8, 8)))"
    assert cli("run", "-o", tmp_path, "--", sys.executable, "-c", script).status == 0
    setting = hloscope.fit(tmp_path, budget="1GiB", device="h100").memory_limit_setting
    assert re.findall(r"XLA_\w+", setting) == [OLD]


def remedy(verdict, pool):
    return remedy_for(verdict, Incident(requested_bytes=70 << 30, client="jax"), pool)


@pytest.mark.parametrize(
    "pool, room, suggests_async",
    [
        (Pool("0.11.2", {}), f"raise {NEW}.", True),
        (Pool("0.11.2", {OLD: "0.5"}), f"raise {OLD}.", True),
        (Pool("0.12.1", {}), "may already take the whole card", False),
        (Pool("0.12.1", {OLD: "0.5"}), f"Remove {OLD},", False),
        (Pool("0.12.1", {POLICY: "0.5-0.8"}), f"Remove {POLICY} in XLA_FLAGS", False),
        (Pool("0.12.1", {PREALLOCATE: "false"}), f"raise {NEW}.", True),
        (Pool("0.12.1"), f"Leave {NEW} unset", False),
    ],
)
def test_no_remedy_for_more_room_lowers_the_limit(pool, room, suggests_async):
    too_large = remedy("program_too_large", pool)
    assert room in too_large and ("raise" in too_large) == ("raise" in room)
    assert not (NEW in too_large and OLD in too_large)
    assert ("cuda_async" in remedy("fragmentation", pool)) == suggests_async


def test_with_no_version_each_remedy_says_which_versions_it_is_for():
    assert "Before 0.12.1, raise" in remedy("program_too_large", Pool())
    assert "cuda_async (only before JAX 0.12.1" in remedy("fragmentation", Pool())
