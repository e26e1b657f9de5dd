"""A run that went wrong gets no all-clear, and `--steps` ends a run."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
from samples import SAMPLES

import hloscope

PROGRAM = "import os, jax, jax.numpy as jnp\ndef scale(x): return x * 2 + 1\njax.jit(scale)(jnp.ones(1024))\n"


def run(cli, tmp_path, script, *options):
    (tmp_path / "train.py").write_text(script)
    return cli("run", "-o", tmp_path / "dump", *options, "--", sys.executable, tmp_path / "train.py")


@pytest.mark.slow
def test_a_small_program_that_finished_is_healthy(cli, tmp_path):
    assert "looks healthy" in run(cli, tmp_path, PROGRAM).flat
    assert hloscope.load(tmp_path / "dump").verdict == "not_inflated"
    assert hloscope.fit(tmp_path / "dump", budget="1GiB").fits is True


@pytest.mark.slow
@pytest.mark.parametrize(
    "script, words",
    [
        (PROGRAM + "raise KeyError('data')", "The run failed"),
        (PROGRAM + "os.kill(os.getpid(), 9)", "The run was killed"),
        ("import jax.numpy as jnp\njnp.ones(8) + 1", "not a compiled step"),
    ],
    ids=["crashed", "killed", "no step"],
)
def test_no_output_clears_a_run_that_may_have_missed_its_step(cli, tmp_path, script, words):
    dump, page = tmp_path / "dump", tmp_path / "report.html"
    shown = run(cli, tmp_path, script).flat
    hloscope.load(dump).save(tmp_path / "copy")
    cli("report", dump, "-o", page)
    for text in (shown, cli("explain", dump).flat, cli("explain", tmp_path / "copy").flat, page.read_text()):
        assert words in text and "healthy" not in text and "not to blame" not in text
    described = json.loads(cli("explain", dump, "--json").out)
    assert described["verdict"] is None and words in " ".join(described["notes"])
    assert hloscope.fit(dump, budget="1GiB").fits is None
    assert hloscope.scan([dump]).verdict.isna().all()
    assert words in cli("diff", tmp_path / "copy", dump).flat


@pytest.mark.slow
def test_a_run_that_was_killed_together_with_hloscope_is_not_cleared(tmp_path):
    command = [sys.executable, "-m", "hloscope", "run", "-o", tmp_path, "--", sys.executable, "-c"]
    script = PROGRAM + "print('compiled', flush=True)\ninput()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*command, script], start_new_session=True, **pipes) as process:
        assert process.stdout.readline() == b"compiled\n"
        os.killpg(process.pid, signal.SIGKILL)
    analysis = hloscope.load(tmp_path)
    assert analysis.verdict is None and "has not ended" in repr(analysis)


def test_a_block_that_raised_is_not_cleared(tmp_path):
    with pytest.raises(KeyError), hloscope.capture(tmp_path):
        exec(PROGRAM + "raise KeyError('data')", {})
    assert "The run failed" in repr(hloscope.load(tmp_path))


def test_findings_stand_in_a_stored_run_that_has_only_an_exit_status(tmp_path):
    dump = shutil.copytree(SAMPLES / "gpu_cond_residuals", tmp_path / "dump")
    (dump / "hloscope.json").write_text(json.dumps({"format": 1, "runs": [{"folder": ".", "exit_status": 1}]}))
    analysis, clean = hloscope.load(dump), hloscope.load(SAMPLES / "gpu_cond_residuals")
    assert "The run failed" in repr(analysis)
    assert (analysis.verdict, analysis.findings) == (clean.verdict, clean.findings)
    assert hloscope.fit(dump, budget="1MiB").fits is False


def test_a_run_that_failed_does_not_pass_the_gate_on_growth(cli, tmp_path):
    clean, dump = SAMPLES / "gpu_healthy", shutil.copytree(SAMPLES / "gpu_healthy", tmp_path / "dump")
    (dump / "hloscope.json").write_text(json.dumps({"format": 1, "runs": [{"folder": ".", "exit_status": 1}]}))
    gated = cli("diff", clean, dump, "--max-growth", "5%")
    assert gated.status == 1 and "The run failed" in gated.err
    assert cli("diff", clean, dump).status == cli("diff", dump, clean, "--max-growth", "5%").status == 0


JAX_LOOP = """
import jax, jax.numpy as jnp
def loss(w): return jnp.sum(jnp.sin(w @ w))
prepare, w = jax.jit(lambda w: w * 2), jnp.ones((64, 64))
for _ in range(5): w = prepare(w)
step = jax.jit(jax.grad(loss)){}
for i in range(9):
    step(w)
    print("trip", i)
"""
KERAS_LOOP = """
import keras, numpy as np
model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(8)])
model.compile("sgd", "mse", jit_compile=True)
x = np.ones((36, 8), "float32")
model.predict(x, batch_size=4, verbose=0)
told = keras.callbacks.LambdaCallback(on_train_batch_end=lambda i, logs: print("trip", i))
model.fit(x, x, batch_size=4, verbose=0, callbacks=[told])
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "script",
    [JAX_LOOP.format(""), JAX_LOOP.format(".lower(w).compile()"), KERAS_LOOP],
    ids=["jit", "compiled", "keras"],
)
def test_steps_ends_the_command_after_so_many_training_steps(cli, tmp_path, monkeypatch, script):
    if script is KERAS_LOOP:
        pytest.importorskip("tensorflow")
        monkeypatch.setenv("KERAS_BACKEND", "tensorflow")
    result = run(cli, tmp_path, script, "--steps", "3")
    assert result.status == 0 and "trip 2" in result.out and "trip 3" not in result.out
    assert "after 3 training steps" in result.err


@pytest.mark.slow
def test_steps_says_so_if_it_ended_nothing(cli, tmp_path):
    assert "ran to its end" in run(cli, tmp_path, PROGRAM, "--steps", "1").err


@pytest.mark.slow
def test_steps_holds_under_a_target(cli, tmp_path):
    pytest.importorskip("jax_plugins.xla_cuda13")
    result = run(cli, tmp_path, JAX_LOOP.format(""), "--target", "l4", "--steps", "1")
    assert "trip 0" in result.out and "trip 1" not in result.out and "Planned for l4" in result.flat
