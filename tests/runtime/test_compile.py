import os
import signal
import threading

import pytest

import hloscope
from hloscope.runtime.compiling import compile
from hloscope.runtime.subject import Options
from hloscope.runtime.targets.hlo_text import CompilerProcess, HloSubject

jax = pytest.importorskip("jax")

CHAIN = """HloModule chain
ENTRY e {
  p = f32[1024] parameter(0)
  s = f32[1024] sine(p)
  ROOT c = f32[1024] add(s, p)
}"""


@pytest.fixture(scope="module")
def process():
    with CompilerProcess("cpu") as process:
        yield process


@pytest.mark.slow
def test_hlo_text_compiles_after_bad_text_and_takes_options(process, tmp_path):
    with pytest.raises(hloscope.HloscopeError, match=r"(?i)error"):
        compile(HloSubject("HloModule m\nENTRY e { nonsense", process), into=str(tmp_path))
    with pytest.raises(hloscope.HloscopeError, match="xla_no_such_option"):
        compile(HloSubject(CHAIN, process), None, Options({"xla_no_such_option": True}), into=str(tmp_path))
    compiled = compile(HloSubject(CHAIN, process), into=str(tmp_path))
    assert hloscope.load(compiled.directory).allocated_by_kind["output"] == 4096


@pytest.mark.slow
def test_a_crash_of_the_compiler_is_an_error_and_the_next_compilation_works(process, tmp_path):
    process.start()
    process._child.send_signal(signal.SIGSTOP)
    threading.Timer(0.3, process._child.kill).start()
    with pytest.raises(hloscope.HloscopeError, match="crashed"):
        compile(HloSubject(CHAIN, process), into=str(tmp_path))
    assert hloscope.load(compile(HloSubject(CHAIN, process), into=str(tmp_path)).directory).backend == "cpu"


@pytest.mark.slow
def test_a_child_that_ended_while_idle_is_replaced(process, tmp_path):
    process.start()
    process._child.send_signal(signal.SIGINT)
    process._child.wait()
    assert hloscope.load(compile(HloSubject(CHAIN, process), into=str(tmp_path)).directory).backend == "cpu"


def test_ctrl_c_ends_a_compilation_that_hangs(process, tmp_path):
    process.start()
    child = process._child
    child.send_signal(signal.SIGSTOP)
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        compile(HloSubject(CHAIN, process), into=str(tmp_path))
    assert child.poll() is not None


def test_what_cannot_be_done_is_refused(process, tmp_path):
    with pytest.raises(hloscope.HloscopeError, match="out of time"), CompilerProcess("cpu") as fresh:
        compile(HloSubject(CHAIN, fresh, seconds=0), into=str(tmp_path))
    with pytest.raises(hloscope.HloscopeError, match="donated"):
        compile(HloSubject(CHAIN, process), None, Options(donated=frozenset({0})), into=str(tmp_path))


def test_a_comparison_writes_no_record_until_it_is_saved_whole(tmp_path):
    def step(x):
        return jax.numpy.sin(x) @ x

    analysis = hloscope.compare(step, jax.numpy.ones((64, 64)), steps=2)
    assert "hloscope.json" not in os.listdir(analysis._files.directory)
    analysis.save(tmp_path)
    record = hloscope.load(tmp_path)._explanation.record
    assert record == analysis._explanation.record
    assert len(record.eager[0][1].steps) == 2
    assert "return jax.numpy.sin(x) @ x" in record.quotes[__file__].values()
