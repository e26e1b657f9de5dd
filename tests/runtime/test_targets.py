"""Dumps that are compiled again for an absent GPU."""

import io
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace

import pytest
from samples import SAMPLES

import hloscope
from hloscope.analysis.opening.paths import choose_module, explain_path
from hloscope.dumps.record import read_record
from hloscope.model.record import GpuReading, Record
from hloscope.runtime import progress
from hloscope.runtime.subject import Options
from hloscope.runtime.targets import absent_devices
from hloscope.runtime.targets.hlo_text import process_for
from hloscope.runtime.targets.names import target_named
from hloscope.runtime.targets.planning import plan_dump

try:
    absent_devices.check_gpu_compiler()
except hloscope.HloscopeError as error:
    pytest.skip(str(error), allow_module_level=True)

H200 = target_named("h200")
# As newer XLA prints it, with a constant left out, and its arguments in one tuple.
NEWER = """HloModule step, input_output_alias={ {1}: (0, {1}, may-alias) }

ENTRY %main (p: (f32[1024], f32[1024])) -> (pred[1024], f32[1024]) {
  %p = (f32[1024]{0}, f32[1024]{0}) parameter(0)
  %nest = ((f32[1024]{0}, f32[1024]{0})) tuple(%p)
  %table = f32[1024]{0} constant({...})
  %sum = f32[1024]{0} add(%p#0, %table), metadata={op_type="AddV2" op_name="a %p#0" source_file="m.py" source_line=3}
  %same = f32[1024]{0} copy(%sum)
  %less = pred[1024]{0} compare(%same, %nest#0#1), direction=LT, order=TOTAL
  ROOT %both = (pred[1024]{0}, f32[1024]{0}) tuple(%less, %same)
}
"""
CALLING = """HloModule calling

ENTRY %main (p: f32[256]) -> f32[256] {
  %p = f32[256]{0} parameter(0)
  ROOT %c = f32[256]{0} custom-call(%p), custom_call_target="NAME", api_version=API_VERSION_TYPED_FFI
}
"""
SHARDED = """
import sys, jax, numpy
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
from hloscope.runtime.targets.absent_devices import devices_of
from hloscope.runtime.targets.names import target_named

def compiled(devices, options):
    rows = NamedSharding(Mesh(numpy.array(devices), ("x",)), P("x"))
    x = jax.ShapeDtypeStruct((512, 512), "float32", sharding=rows)
    return jax.jit(lambda w, x: (w - (x @ w).T @ x, x @ w), donate_argnums=0).lower(x, x).compile(options)

compiled(jax.devices("cpu"), {"xla_dump_to": sys.argv[1], "xla_dump_hlo_as_text": True})
m = compiled(devices_of(target_named("h200x8")), {"xla_gpu_enable_triton_gemm": False}).memory_analysis()
print(m.argument_size_in_bytes + m.output_size_in_bytes + m.temp_size_in_bytes - m.alias_size_in_bytes)
"""


@pytest.fixture
def plan(tmp_path_factory):
    def run(source, target=H200, **keywords):
        if isinstance(source, str):
            text, source = source, tmp_path_factory.mktemp("original")
            (source / "module_0007.m.before_optimizations.txt").write_text(text)
        return plan_dump(choose_module(source), target, str(tmp_path_factory.mktemp("plan")), **keywords)

    return run


@pytest.mark.slow
def test_a_tensorflow_dump_keeps_its_own_side_of_the_story(plan):
    original = explain_path(SAMPLES / "tf_cond_residuals")
    files, planned = plan(SAMPLES / "tf_cond_residuals")
    assert (planned.dump.backend, planned.dump.name) == ("gpu", original.dump.name)
    assert planned.framework.name == "tensorflow"
    assert planned.eager == original.eager
    assert planned.findings[0].cause == "cond_residuals"
    again = explain_path(files.directory)
    assert (again.record.target, again.notes) == ("h200", planned.notes)
    assert again.timeline.allocated_bytes == planned.timeline.allocated_bytes


def test_the_plan_is_close_to_a_real_gpus(plan):
    real = explain_path(SAMPLES / "gpu_cond_residuals")
    _, planned = plan(SAMPLES / "gpu_cond_residuals")
    assert planned.timeline.allocated_bytes == pytest.approx(real.timeline.allocated_bytes, rel=0.1)
    assert planned.findings[0].sources == real.findings[0].sources


def test_a_bundle_gives_the_plan_of_its_dump(plan, cli, tmp_path):
    assert cli("share", SAMPLES / "tf_cond_residuals", "-o", tmp_path / "bundle.zip").status == 0
    whole, shared = (plan(source)[1] for source in (SAMPLES / "tf_cond_residuals", tmp_path / "bundle.zip"))
    assert shared.timeline.allocated_bytes == pytest.approx(whole.timeline.allocated_bytes, rel=0.01)


def test_newer_spellings_compile_and_the_original_text_is_kept(plan):
    files, planned = plan(NEWER)
    assert planned.dump.assignment.bytes_by_kind()["constant"] == 4096
    assert planned.dump.assignment.bytes_by_kind()["output"] < 4096  # the second result takes an argument's place
    with open(files.files["before"].path) as before, open(files.files["after"].path) as after:
        assert before.read() == NEWER
        assert 'op_type="AddV2" op_name="a %p#0"' in after.read()


def test_the_original_gpus_reading_is_dropped(plan):
    reading = GpuReading(**dict.fromkeys(GpuReading.__dataclass_fields__, 1))
    files, _ = plan(NEWER, record=Record(function="step", gpu=reading, limit_bytes=1))
    assert read_record(files.directory) == Record(function="step", limit_bytes=H200.pool_bytes, target="h200")


@pytest.mark.slow
def test_a_sharded_dump_has_the_total_that_xla_gives_its_function(plan, cli, tmp_path):
    environment = {**os.environ, "XLA_FLAGS": "--xla_force_host_platform_device_count=8"}
    total = subprocess.check_output([sys.executable, "-c", SHARDED, tmp_path], env=environment, text=True)
    _, planned = plan(tmp_path)
    constant_bytes = planned.dump.assignment.bytes_by_kind()["constant"]
    assert planned.timeline.allocated_bytes - constant_bytes == int(total)
    assert any("planned for 8 of h200" in note for note in planned.notes)
    with pytest.raises(hloscope.HloscopeError, match="sharded over 8 devices, but h200x4 has 4"):
        plan(tmp_path, target_named("h200x4"))
    assert not any("bundle" in note for note in planned.notes)
    bundle = tmp_path / "bundle.zip"
    assert cli("share", tmp_path, "-o", bundle).status == 0
    assert any("only some of a program's sharding" in note for note in plan(bundle)[1].notes)


def test_a_program_for_one_device_says_so_on_eight(plan):
    assert any("not sharded" in note for note in plan(NEWER, target_named("h200x8"))[1].notes)


def test_a_call_that_only_a_cpu_has_is_named(plan):
    with pytest.raises(hloscope.HloscopeError, match="calls lapack_spotrf_ffi, which only a CPU has"):
        plan(CALLING.replace("NAME", "lapack_spotrf_ffi"))


def test_a_plan_is_used_although_a_kernel_is_missing(plan):
    _, planned = plan(CALLING.replace("NAME", "my_kernel"))
    assert planned.timeline.allocated_bytes == 2048
    assert any("my_kernel" in note for note in planned.notes)


def test_what_cannot_be_planned_is_refused(plan, tmp_path):
    with pytest.raises(hloscope.HloscopeError, match="cannot be planned for h200.*xla_no_such_option"):
        plan(NEWER, options=Options({"xla_no_such_option": True}))
    shutil.copytree(SAMPLES / "gpu_healthy", tmp_path / "dump", ignore=shutil.ignore_patterns("*before_opt*"))
    with pytest.raises(hloscope.HloscopeError, match="needs the unoptimised HLO"):
        plan(tmp_path / "dump")


def test_the_child_stays_warm_sees_no_card_and_ends_on_ctrl_c(plan):
    plan(NEWER)
    child = process_for(H200)._child
    plan(NEWER, replace(H200, name="H200"))
    assert process_for(H200)._child is child
    with open(f"/proc/{child.pid}/environ") as variables:
        assert "CUDA_VISIBLE_DEVICES=" in variables.read().split("\0")
    child.send_signal(signal.SIGSTOP)  # as in a compilation that takes hours
    threading.Timer(0.5, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        plan(NEWER)
    assert child.poll() is not None


@pytest.mark.parametrize(
    ("platform", "versions", "message"),
    [
        ("darwin", {}, "only for Linux"),
        ("linux", {"jaxlib": "0.10.2"}, r"\[gpu\]"),
        ("linux", {"jaxlib": "0.10.2", "jax-cuda13-pjrt": "0.11.0"}, "pip install jax-cuda13-pjrt==0.10.2"),
    ],
)
def test_what_is_missing_is_named(monkeypatch, platform, versions, message):
    monkeypatch.setattr(sys, "platform", platform)
    monkeypatch.setattr(absent_devices, "_version", versions.get)
    with pytest.raises(hloscope.HloscopeError, match=message):
        absent_devices.devices_of(H200)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_a_terminal_shows_progress(monkeypatch, is_terminal):
    stream = type("Stream", (io.StringIO,), {"isatty": lambda _: is_terminal})()
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    with progress.waiting("Compiling for h200"):
        time.sleep(0.3)
    assert ("Compiling for h200: 0 s" in stream.getvalue()) == is_terminal
