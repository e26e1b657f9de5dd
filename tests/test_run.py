"""`hloscope run`, on real processes."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
from samples import EXPECTED, MIB, SAMPLES

import hloscope
from hloscope.capture.environment import with_flags

CONDITIONAL = """\
import sys, jax, jax.numpy as jnp
@jax.jit
def step(ws, x, use):
    def loss(ws, x):
        for w in ws:
            x = jax.lax.cond(use, lambda x, w: jnp.sin(jnp.sin(x @ w) @ w), lambda x, w: x * 0.5, x, w)
        return jnp.mean(x**2)
    return jax.grad(loss)(ws, x)
for i in range(4):
    step([jnp.ones((64, 64))] * 4, jnp.ones((4096, 64)), i == 1)
print("trained")
sys.exit(3)
"""


def test_jax_script_is_dumped_measured_and_explained_the_same_elsewhere(cli, tmp_path):
    script, dump = tmp_path / "train.py", tmp_path / 'my "dump" dir'
    script.write_text(CONDITIONAL)
    result = cli("run", "-o", dump, "--compare-eager", "--steps", "3", "--", sys.executable, script)
    assert result.status == 3 and result.out.startswith("trained")
    assert "2 steps" in result.out and "4 × false branch at train.py:6" in result.out
    script.unlink()
    dump.rename(tmp_path / "moved")
    assert cli("explain", tmp_path / "moved").out.strip() in result.out
    analysis = hloscope.load(tmp_path / "moved")
    assert (analysis.eager.kind, analysis.verdict, analysis.findings[0].cause) == (
        "measured",
        "depends",
        "cond_residuals",
    )
    assert analysis.eager.peak_bytes == pytest.approx(3 * MIB, rel=0.05)  # x, and two values of the chain
    assert set(analysis.versions) == {"python", "jax"}

    record = tmp_path / "moved" / "hloscope.json"
    for damaged, message in ((record.read_text()[:200], "cannot be read"), ('{"format": 99}', "newer hloscope")):
        record.write_text(damaged)
        analysis = hloscope.load(tmp_path / "moved")
        assert analysis.eager.kind == "estimated" and message in " ".join(analysis.notes)


def test_processes_and_runs_keep_their_own_modules_despite_a_cache(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    monkeypatch.setenv("XLA_FLAGS", "--xla_force_host_platform_device_count=3")
    script = tmp_path / "job.py"
    script.write_text(
        "import jax\nassert jax.device_count() == 3\n"
        "def wanted(x): return x @ x\njax.jit(wanted)(jax.numpy.ones((8, 8)))"
    )
    once = f"{sys.executable} {script}"
    for command in (f"{once} && {once}", once):
        assert cli("run", "-o", tmp_path / "d", "--module", "wanted", "--", "sh", "-c", command).status == 0
    assert [file.name.split(".")[1] for file in (tmp_path / "d").rglob("*-buffer-assignment.txt")] == ["jit_wanted"] * 3
    assert len(json.loads((tmp_path / "d" / "hloscope.json").read_text())["runs"]) == 2


def test_tensorflow_gets_the_users_line_and_measured_peaks(cli, tmp_path):
    command = (sys.executable, SAMPLES / "tf_cases.py", "cond_residuals", "jit")
    data = json.loads(cli("run", "-o", tmp_path, "--compare-eager", "--json", "--", *command).out)
    assert data["findings"][0]["sources"][0] == {"file": str(SAMPLES / "tf_cases.py"), "line": 26}
    assert 28 not in [source["line"] for source in data["findings"][0]["sources"]]  # the line of tape.gradient
    assert data["eager"]["peak_bytes"] == pytest.approx(EXPECTED["tf_cond_residuals"]["measured_eager_bytes"], rel=0.15)
    assert 9 * MIB < data["graph_mode_bytes"] < data["allocated_bytes"]


def test_memory_limit_reproduces_a_failure(cli, tmp_path):
    command = (sys.executable, SAMPLES / "tf_cases.py", "cond_residuals", "jit")
    result = cli("run", "-o", tmp_path, "--memory-limit", "128MiB", "--", *command)
    assert result.status != 0
    assert "[program_too_large]" in result.out and "by name and requested size" in result.flat
    assert "cond_residuals]" in result.out and "does not fit the memory limit of 128 MiB" in result.flat


def test_bad_commands_get_a_message(cli, tmp_path):
    missing = cli("run", "-o", tmp_path, "--", "no-such-program")
    assert missing.status == 2 and "command not found" in missing.err
    idle = cli("run", "-o", tmp_path, "--", sys.executable, "-c", "pass")
    assert idle.status == 0 and "compiled nothing" in idle.err
    killed = cli("run", "-o", tmp_path, "--", "sh", "-c", "kill -9 $$")
    assert killed.status == 137 and "signal" in killed.err
    assert cli("run", "-o", tmp_path).status == 2
    (tmp_path / "file").touch()
    assert "cannot hold the dump" in cli("run", "-o", tmp_path / "file", "--", "true").err


def test_a_full_disk_is_the_last_word(cli, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert "is full" in cli("run", "-o", tmp_path, "--", "true").err.splitlines()[-1]


def test_interrupt_reaches_the_command(tmp_path):
    # A handler of its own, because a shell starts background jobs with SIGINT ignored.
    child = (
        "import signal, time; signal.signal(signal.SIGINT, lambda *_: exit(7)); "
        f"open({str(tmp_path / 'up')!r}, 'w'); time.sleep(60)"
    )
    command = [sys.executable, "-m", "hloscope", "run", "-o", tmp_path, "--", sys.executable, "-c", child]
    with subprocess.Popen(command, start_new_session=True, stderr=subprocess.DEVNULL) as process:
        while not (tmp_path / "up").exists() and process.poll() is None:
            time.sleep(0.05)
        time.sleep(0.3)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 7


def test_printed_settings_work_in_a_shell_and_keep_the_users_hook(cli, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('own hook')")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    settings = cli("run", "-o", tmp_path / "a b", "--print-env").out
    program = f"{sys.executable} -c 'import jax; jax.numpy.ones(4) + 1'"
    assert "own hook" in subprocess.run(["sh", "-c", settings + program], capture_output=True, text=True).stdout
    assert hloscope.load(tmp_path / "a b").allocated_bytes > 0


def test_users_flags_are_kept(tmp_path):
    assert with_flags("--a='x y' --xla_dump_to=/old stray --b", ["--ours"]) == "--a='x y' --ours stray --b"
    (tmp_path / "flags").write_text("--a=1\n--b")
    assert with_flags(str(tmp_path / "flags"), ["--ours"]) == "--a=1 --b --ours"
    with pytest.raises(hloscope.HloscopeError, match="takes it for a file"):
        with_flags("/no/such/file", [])
