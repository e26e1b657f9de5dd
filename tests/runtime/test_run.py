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
from hloscope.frameworks.pool import FRACTION, OLD_FRACTION
from hloscope.runtime.agent import flags, gpu
from hloscope.runtime.script.command import run_command
from hloscope.runtime.script.environment import dump_environment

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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_tensorflow_gets_the_users_line_and_measured_peaks(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("TF_CPU_ALLOCATOR_USE_BFC", "true")  # the script prints its own peak
    command = (sys.executable, SAMPLES / "tf_cases.py", "cond_residuals", "jit")
    data = json.loads(cli("run", "-o", tmp_path, "--compare-eager", "--json", "--", *command).out)
    assert data["findings"][0]["sources"][0] == {"file": str(SAMPLES / "tf_cases.py"), "line": 26}
    assert 28 not in [source["line"] for source in data["findings"][0]["sources"]]  # the line of tape.gradient
    assert data["eager"]["peak_bytes"] == pytest.approx(EXPECTED["tf_cond_residuals"]["measured_eager_bytes"], rel=0.15)
    assert 9 * MIB < data["graph_mode_bytes"] < data["allocated_bytes"]


@pytest.mark.slow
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


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1"])
def test_a_signal_reaches_the_command(tmp_path, name):
    # A handler of its own, because a shell starts background jobs with SIGINT ignored.
    child = (
        f"import signal, time; signal.signal(signal.{name}, lambda *_: exit(7)); "
        f"open({str(tmp_path / 'up')!r}, 'w'); time.sleep(60)"
    )
    command = [sys.executable, "-m", "hloscope", "run", "-o", tmp_path, "--", sys.executable, "-c", child]
    with subprocess.Popen(command, start_new_session=True, stderr=subprocess.DEVNULL) as process:
        while not (tmp_path / "up").exists() and process.poll() is None:
            time.sleep(0.05)
        time.sleep(0.3)
        process.send_signal(signal.Signals[name])
        assert process.wait(30) == 7


def test_a_hang_up_under_nohup_interrupts_nothing():
    earlier = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        outcome = run_command(["sh", "-c", "sleep 0.3; kill -HUP $PPID; sleep 0.3"], {})
    finally:
        signal.signal(signal.SIGHUP, earlier)
    assert (outcome.status, outcome.was_interrupted) == (0, False)


@pytest.mark.slow
def test_printed_settings_work_in_a_shell_and_keep_the_users_hook(cli, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('own hook')")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    settings = cli("run", "-o", tmp_path / "a b", "--print-env").out
    program = f"{sys.executable} -c 'import jax; jax.numpy.ones(4) + 1'"
    assert "own hook" in subprocess.run(["sh", "-c", settings + program], capture_output=True, text=True).stdout
    assert hloscope.load(tmp_path / "a b").allocated_bytes > 0


def test_users_flags_are_kept(tmp_path):
    def dumping(users):
        return dump_environment({"XLA_FLAGS": users}, "/new")["XLA_FLAGS"]

    ours = "--xla_dump_to=/new --xla_dump_hlo_as_text"
    assert dumping("--a='x y' --xla_dump_to=/old stray --b") == f"--a='x y' {ours} stray --b"
    (tmp_path / "flags").write_text("--a=1\n--b")
    assert dumping(str(tmp_path / "flags")) == f"--a=1 --b {ours}"
    with pytest.raises(hloscope.HloscopeError, match="takes it for a file"):
        dumping("/no/such/file")


def test_a_measured_run_neither_dumps_nor_clusters():
    users = {"XLA_FLAGS": "--xla_dump_to=/old --xla_dump_hlo_as_dot --a", "TF_XLA_FLAGS": "--tf_xla_auto_jit=2 --b"}
    assert flags.for_measuring(users) == {"XLA_FLAGS": "--a", "TF_XLA_FLAGS": "--b --tf_xla_auto_jit=-1"}


CACHED = """\
import os
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_dump_max_hlo_modules=1"
import jax
jax.config.update("jax_enable_compilation_cache", True)
jax.config.update("jax_compilation_cache_dir", "cache")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.jit(lambda x: jax.numpy.sin(x @ x.T))(jax.numpy.ones((2048, 8)))
"""


@pytest.mark.slow
def test_neither_the_scripts_cache_nor_limiting_flags_empty_the_dump(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(CACHED)
    subprocess.run([sys.executable, "train.py"], check=True)
    assert os.listdir("cache")
    limits = "--xla_dump_hlo_module_re=other --xla_dump_hlo_unoptimized_snapshots --xla_dump_disable_metadata"
    monkeypatch.setenv("XLA_FLAGS", limits)
    result = cli("run", "--json", "--", sys.executable, "train.py")
    data = json.loads(result.out)
    assert data["allocated_bytes"] >= 2048 * 2048 * 4 and data["live_at_peak"][0]["source"]["line"] == 7
    assert "--xla_dump_hlo_module_re" in result.err


@pytest.fixture
def card_of_8_gib(monkeypatch):
    monkeypatch.setattr(gpu, "card", lambda: {"name": "card", "total_bytes": 8192 * MIB})


@pytest.mark.parametrize(
    "users, expected",
    [((), FRACTION), ((FRACTION,), FRACTION), ((OLD_FRACTION,), OLD_FRACTION), ((FRACTION, OLD_FRACTION), FRACTION)],
)
def test_memory_limit_leaves_one_fraction_set(card_of_8_gib, users, expected):
    base = dict.fromkeys(users, "0.9")
    result = base | dump_environment(base, "/new", limit_bytes=2048 * MIB)
    assert {name: result[name] for name in (FRACTION, OLD_FRACTION) if result.get(name)} == {expected: "0.250000"}


@pytest.mark.slow
def test_memory_limit_overrules_a_fraction_that_the_script_sets(card_of_8_gib, tmp_path):
    script = (
        f"import os, jax; os.environ['{OLD_FRACTION}'] = '0.9'; from jax._src.lib import xla_client; "
        "options = xla_client.generate_pjrt_gpu_plugin_options(); "
        "print(options.get('memory_fraction_policy') or options['memory_fraction'])"
    )
    environment = os.environ | dump_environment(os.environ, str(tmp_path), limit_bytes=2048 * MIB)
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "0.25\n"
