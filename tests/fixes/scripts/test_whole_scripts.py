import json
import os
import pickle
import re
import signal
import subprocess
import sys
import textwrap
import time

import numpy as np
import pytest

import hloscope

GIB = 1 << 30
TRAINING = """
import sys
import jax, jax.numpy as jnp, numpy as np

WIDTH, ROWS = map(int, sys.argv[1:3])

@jax.jit
def step(w, x):
    loss, gradient = jax.value_and_grad(lambda w: jnp.mean(jnp.sin(jnp.tanh(x @ w) @ w.T) ** 2))(w)
    return w - gradient, loss

w, x = jax.random.normal(jax.random.key(0), (8, WIDTH)) / 20, jax.random.normal(jax.random.key(1), (ROWS, 8))
for _ in range(3):
    w, loss = step(w, x)
    print("loss", loss)
"""


@pytest.fixture
def run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def go(options, code, *arguments):
        (tmp_path / "train.py").write_text(textwrap.dedent(code))
        return cli("run", "-o", "out", *options.split(), "--", sys.executable, "train.py", *arguments)

    return go


def losses(text):
    return [float(loss) for loss in re.findall(r"^loss (\S+)", text, re.M)]


@pytest.mark.slow
def test_a_script_is_shrunk_and_its_plan_gives_the_same_program(run, tmp_path):
    plain = run("--json", TRAINING, 512, 1024)
    searched = run("--json --shrink --budget 1MiB", TRAINING, 512, 1024)
    followed = run("--json --plan out/run-002/plan.json", TRAINING, 512, 1024)
    sizes = [json.loads(each.out)["allocated_bytes"] for each in (plain, searched, followed)]
    assert sizes[0] > 1 << 20 > sizes[1] == sizes[2] and "Searching" not in followed.err
    for each in (searched, followed):
        assert each.status == 0 and losses(each.err) == pytest.approx(losses(plain.err), rel=1e-4)
    assert "hloscope run --plan out/run-002/plan.json --" in searched.err
    assert hloscope.load(tmp_path / "out/run-002", "step").allocated_bytes == sizes[1]


@pytest.mark.slow
def test_a_dry_run_plans_what_could_never_run_and_its_plan_makes_it_fit(run, tmp_path):
    large = run("--json --dry-run --target l4", TRAINING, 1 << 17, 1 << 17)
    answer = json.loads(large.out)
    assert (large.status, answer["target"], answer["module"]) == (1, "l4", "jit_step")
    assert answer["allocated_bytes"] >= 64 * GIB and losses(large.err) == [0, 0, 0]
    assert "It does not fit" in large.err and "hloscope run --dry-run --shrink --target l4 --" in large.err
    assert hloscope.load(tmp_path / "out/run-001").target == "l4"
    shrunk = run("--json --dry-run --target l4 --shrink", TRAINING, 1 << 17, 1 << 17)
    assert shrunk.status == 0 and json.loads(shrunk.out)["allocated_bytes"] < 24 * GIB
    small = run("--plan out/run-002/plan.json", TRAINING, 512, 1024)
    assert "step is compiled with the edits of the plan" in small.err and all(losses(small.out))


@pytest.mark.slow
def test_a_dry_run_takes_little_memory_and_what_only_the_target_can_compile_is_no_obstacle(run):
    code = """
        import jax, jax.numpy as jnp, numpy as np
        from jax.sharding import NamedSharding, PartitionSpec as P

        mesh = jax.sharding.Mesh(np.array(jax.devices()), ("d",))
        layers = [jnp.full((1024, 1024), 0.5) + number for number in range(2000)]  # each is small, and all are 8 GiB
        w = jax.device_put(jnp.ones((1 << 16, 1 << 15)), NamedSharding(mesh, P("d")))
        keys = jax.device_put(jax.random.split(jax.random.key(0), 1 << 25), NamedSharding(mesh, P("d")))
        frozen, count = jnp.ones((1 << 15, 1 << 12)), jax.new_ref(jax.device_put(0, NamedSharding(mesh, P())))

        def loss(w):
            jax.debug.callback(lambda value: None, w[0, 0])
            return jnp.sum(jnp.tanh(w @ frozen)) + jnp.linalg.cholesky(w[:64, :64]).sum()

        def step(w, keys, count):
            count[...] += 1
            return w - jax.grad(loss)(w), keys[:2]

        compiled = jax.jit(step, donate_argnums=0).lower(w, keys, count).compile()
        new, few = compiled(w, keys, count)
        assert w.is_deleted() and new.sharding.is_equivalent_to(NamedSharding(mesh, P("d")), 2) and few.shape == (2,)
        print(open("/proc/self/status").read())  # getrusage would give the peak of the process that started it
    """
    result = run("--json --dry-run --target h100x4", code)
    step = next(program for program in json.loads(result.out)["programs"] if program["has_gradient"])
    assert result.status == 0 and int(re.search(r"VmHWM:\s+(\d+)", result.err)[1]) << 10 < 2 * GIB
    assert step["allocated_bytes"] > 2.5 * GIB and step["other_bytes"] == 2000 * (4 << 20)


@pytest.mark.slow
def test_a_dry_run_plans_sharded_cudnn_attention(run):
    code = """
        import jax, jax.numpy as jnp, numpy as np
        from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

        def loss(q):
            return jax.nn.dot_product_attention(q, q, q, implementation="cudnn").sum()

        rows = NamedSharding(Mesh(np.array(jax.devices()), ("d",)), P("d"))
        jax.jit(loss)(jnp.ones((8, 64, 1, 64), "bfloat16", device=rows))  # small enough to run, if a CPU could
        gradient = jax.jit(jax.grad(loss))(jnp.ones((8, 8192, 8, 64), "bfloat16", device=rows))
        assert gradient.sharding.is_equivalent_to(rows, 4)
    """
    result = run("--json --dry-run --target h100x4", code)
    step = next(program for program in json.loads(result.out)["programs"] if program["has_gradient"])
    shard_bytes = 16 << 20  # the scores would take 128 times as much
    assert result.status == 0 and 4 * shard_bytes < step["allocated_bytes"] < 10 * shard_bytes


@pytest.mark.slow
def test_a_dry_run_takes_the_branch_for_the_targets_platform(run):
    code = """
        import jax, jax.numpy as jnp

        print("on", jax.default_backend(), jax.devices()[0].platform, jax.device_count("gpu"))
        assert jax.local_devices(backend="cuda") == jax.local_devices(0, "gpu") == jax.devices("cpu")
        size = 1 << 15 if jax.default_backend() == "gpu" else 1 << 10
        jax.jit(jax.grad(lambda w: jnp.sin(w).sum()))(jax.device_put(jnp.ones((size, size)), jax.devices("gpu")[0]))
    """
    result = run("--json --dry-run --target h100x2", code)
    assert result.status == 0 and "on gpu gpu 2" in result.err
    assert json.loads(result.out)["allocated_bytes"] == 8 << 30


SAVES = {
    "numpy": ("np.save('old.npy', loss)", "replace or delete old.npy"),
    "pickle": ("pickle.dump(loss, open('old.pickle', 'wb'))", "replace or delete old.pickle"),
    "rename": ("np.save('new.npy', loss); os.replace('new.npy', 'old.npy')", "replace or delete old.npy"),
    "appended": ("open('log.txt', 'a').write('more'); os.remove('log.txt')", "replace or delete log.txt"),
    "large": ("np.save('new.npy', np.stack([w]))", "read an array of f32[8,131072]"),
    "hdf5": ("import h5py; h5py.File('old.pickle', 'w')", "replace or delete old.pickle"),
    "gfile": ("import tensorflow as tf; tf.io.gfile.rmtree('checkpoint')", "replace or delete checkpoint"),
    "orbax": (
        "import orbax.checkpoint as ocp; ocp.PyTreeCheckpointer().save(os.path.abspath('checkpoint'), [w], force=True)",
        "replace or delete",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("way", SAVES)
def test_a_dry_run_never_replaces_the_users_files(run, tmp_path, way):
    import orbax.checkpoint

    np.save("old.npy", np.arange(4))
    (tmp_path / "old.pickle").write_bytes(pickle.dumps([1]))
    (tmp_path / "log.txt").write_text("old")
    orbax.checkpoint.PyTreeCheckpointer().save(tmp_path / "checkpoint", [np.arange(4)])
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    saving, reason = SAVES[way]
    code = f"{TRAINING}import os, pickle; {saving}\nprint('went on')"
    result = run("--dry-run", code, 1 << 17, 256)
    assert f"train.py:{code.count(chr(10))} was about to {reason}" in result.flat and "went on" not in result.out
    assert result.status == 0 and all(path.read_bytes().startswith(content) for path, content in before.items())


@pytest.mark.slow
def test_a_dry_run_that_is_ended_before_any_step_is_no_pass(run):
    code = "import jax.numpy as jnp, numpy as np\nnp.asarray(jnp.ones(1 << 28))"
    result = run("--dry-run --budget 8GiB", code)
    assert result.status == 2 and "No step with a gradient was reached" in result.flat and "It fits" not in result.flat


@pytest.mark.slow
@pytest.mark.parametrize(("patience", "status"), [("_IDLE_SECONDS", 1), ("_IDLE_SECONDS_BEFORE_TRAINING", 2)])
def test_a_long_evaluation_before_training_is_no_pass(run, patience, status):
    code = f"""
        import jax, jax.numpy as jnp
        from hloscope.runtime.dry import course

        course.{patience} = 0
        loss, x = jax.jit(lambda x: x[0] * x[1]), jnp.ones(1 << 28)
        for _ in range(200):
            loss(x)
        jax.jit(jax.grad(loss))(x)
    """
    result = run("--dry-run --budget 1.5GiB", code)
    assert result.status == status and "It fits" not in result.flat


@pytest.mark.slow
def test_eager_mode_is_measured_at_full_size_with_its_branches(run):
    code = """
        import jax, jax.numpy as jnp

        @jax.jit
        def step(x):
            return jax.grad(lambda x: jax.lax.cond(x[0] > 0, lambda: jnp.sin(jnp.sin(x)), lambda: 2 * x).sum())(x)

        x = jnp.ones(1 << 31)
        while True:
            x = step(x)
    """
    result = run("--json --dry-run --compare-eager --steps 2", code)
    answer = json.loads(result.out)
    assert answer["eager"]["kind"] == "measured" and 16 * GIB <= answer["eager"]["peak_bytes"] <= 41 * GIB
    assert "false branch at" in json.dumps(answer) and "called 2 times" in result.err


@pytest.mark.slow
@pytest.mark.parametrize("inside", [False, True], ids=["run", "block"])
def test_sigterm_in_the_search_leaves_no_plan_and_no_temporary_folder(tmp_path, inside):
    slow = "from hloscope.fixes.jax.problem import JaxProblem\nJaxProblem.compile = lambda *_: time.sleep(100)\n"
    block = "block = hloscope.shrinking('1MiB'); block.__enter__()\n" if inside else ""
    (tmp_path / "train.py").write_text(f"import time, jax, hloscope\n{slow}{block}{TRAINING}")
    (scratch := tmp_path / "scratch").mkdir()
    launcher = [] if inside else [sys.executable, "-m", "hloscope", "run", "--shrink", "--budget", "1MiB", "--"]
    command, environment = [*launcher, sys.executable, "train.py", "512", "1024"], os.environ | {"TMPDIR": str(scratch)}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True) as child:
        next(line for line in child.stderr if "Searching for edits" in line)
        assert list(scratch.iterdir())
        time.sleep(0.5)
        child.send_signal(signal.SIGTERM)
        child.communicate()
    assert child.returncode and not list(scratch.iterdir()) and not list(tmp_path.rglob("plan.json*"))


@pytest.mark.parametrize(
    ("files", "remedy"),
    [
        ({"hloscope.py": "raise ImportError('No module named hloscope')"}, "-m pip install"),
        ({"hloscope.py": "__version__ = '0.1.0'"}, "has hloscope 0.1.0"),
        ({}, "needs JAX 0.10 or newer, and this is 0.4.30. Run: pip install -U jax"),
    ],
)
def test_a_python_that_cannot_be_followed_is_refused_with_the_remedy(run, tmp_path, files, remedy):
    for name, text in {**files, "jax.py": "__version__, __version_info__ = '0.4.30', (0, 4, 30)"}.items():
        (tmp_path / name).write_text(text)
    result = run("--dry-run", "import jax\nprint('went on')")
    assert result.status == 2 and remedy in result.err and "went on" not in result.out


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--plan missing.json", "the plan cannot be read"),
        ("--shrink --target l4", "only with --dry-run"),
        ("--budget 1GiB", "--budget is for --shrink and --dry-run"),
        ("--dry-run --memory-limit 1GiB", "takes no --print-env or --memory-limit"),
    ],
)
def test_options_that_cannot_work_are_refused_before_the_script_starts(run, options, cause):
    result = run(options, "print('started')")
    assert result.status == 2 and cause in result.err and "started" not in result.out


def test_after_an_out_of_memory_error_the_command_that_shrinks_is_printed(run):
    result = run("", "raise MemoryError('RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8388608 bytes.')")
    assert f"hloscope run --shrink -- {sys.executable} train.py" in result.err
