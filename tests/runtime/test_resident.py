"""The arrays outside the step: their holders, lines and growth, and what is said of them."""

import collections
import functools
import gc
import json
import subprocess
import sys
import textwrap
import types
import weakref

import jax
import jax.numpy as jnp
import pytest
from browser import opened
from IPython.core.interactiveshell import InteractiveShell
from samples import MIB, ROOT
from traitlets.config import Config

import hloscope
from hloscope.analysis.resident.problems import leading_problems, problems_of
from hloscope.runtime.agent.resident import watcher
from hloscope.runtime.resident.block import watching


@pytest.fixture(autouse=True)
def count_every_step(monkeypatch):
    """How often the arrays are counted must not depend on the machine's speed."""
    monkeypatch.setattr(watcher, "_SHARE", float("inf"))
    gc.collect()


@jax.jit
def step(params, x):
    hidden = jnp.tanh(x @ params["w"])
    return {"w": params["w"] - 1e-4 * x.T @ hidden}, hidden


def train(keep, steps=8):
    """The weights take 4 MiB, and each `hidden` 2 MiB."""
    params, x = {"w": jnp.ones((1024, 1024))}, jnp.ones((512, 1024))
    for _ in range(steps):
        params, hidden = step(params, x)
        keep(hidden)


STEP_LINE = train.__code__.co_firstlineno + 4


def rows_of(analysis):
    return {row.name: row for row in analysis.resident}


def kinds_of(analysis):
    explanation = analysis._explanation
    return [problem.kind for problem in problems_of(explanation.record.resident, explanation)]


@pytest.fixture
def leak(tmp_path):
    history = []
    with hloscope.capture(tmp_path / "dump") as captured:
        train(history.append, steps=12)
    return captured.analysis


def test_a_leak_has_its_line_and_growth_and_leads_the_diagnosis(leak, tmp_path):
    row = rows_of(leak)["history"]
    # The rows are from before the last step, since `train` has returned.
    assert (row.bytes, row.count, row.growth_bytes, row.source.line) == (22 * MIB, 11, 2 * MIB, STEP_LINE)
    assert rows_of(leak)["params"].growth_bytes == 0
    assert repr(leak).index("`history` holds 22 MiB") < repr(leak).index("The compiled program needs")
    leak.save(tmp_path / "saved")
    assert hloscope.load(tmp_path / "dump").resident == hloscope.load(tmp_path / "saved").resident == leak.resident


def test_damaged_rows_cost_only_the_measurements(leak, tmp_path):
    file = tmp_path / "dump" / "hloscope.json"
    file.write_text(file.read_text().replace('"totals":[', '"totals":[1,'))
    analysis = hloscope.load(tmp_path / "dump")
    assert analysis.resident is None and "is damaged" in " ".join(analysis.notes)


@pytest.mark.slow
def test_the_report_draws_the_programs_need_on_top_of_the_arrays(leak, tmp_path, browser):
    leak.report(tmp_path / "page.html")
    with opened(browser, tmp_path / "page.html") as page:
        assert "history" in page.locator(".problem").first.inner_text()
        band, need = (page.locator(f"#process-memory {shape}").last.bounding_box() for shape in ("polygon", "polyline"))
        assert need["y"] < band["y"] and band["width"] > 300


def test_a_bounded_cache_and_a_single_rise_are_no_leak(tmp_path):
    recent, once, calls = collections.deque(maxlen=3), [], iter(range(99))

    def keep(hidden):
        recent.append(hidden)
        if next(calls) == 8:
            once.append(hidden + 1)

    with hloscope.capture(tmp_path) as captured:
        train(keep, steps=12)
    rows = rows_of(captured.analysis)
    assert (rows["recent"].bytes, rows["recent"].growth_bytes, rows["once"].growth_bytes) == (6 * MIB, 0, 0)
    assert "leak" not in kinds_of(captured.analysis)


@pytest.mark.parametrize(("shape", "kinds"), [((1024, 1024), ["second_copy"]), ((2048, 512), [])])
def test_only_the_weights_shapes_make_a_second_copy(tmp_path, shape, kinds):
    with hloscope.capture(tmp_path) as captured:
        restored = {"w": jnp.ones(shape)}
        train(lambda hidden: None)
    assert rows_of(captured.analysis)["restored"].bytes == restored["w"].nbytes
    assert [kind for kind in kinds_of(captured.analysis) if kind in ("second_copy", "leak")] == kinds


def test_a_small_leak_does_not_lead(tmp_path):
    history = []
    with hloscope.capture(tmp_path) as captured:
        train(lambda hidden: history.append(hidden[:32]))
    assert rows_of(captured.analysis)["history"].growth_bytes == MIB // 8
    assert "leak" not in [problem.kind for problem in leading_problems(captured.analysis._explanation)]


class Slotted:
    __slots__ = ("cache",)

    def __getattr__(self, name):
        pytest.exit(f"the search ran the user's code for {name}")


def test_attributes_closures_and_other_holders_are_named(tmp_path):
    def closing_over(table):
        return jax.jit(lambda at: table[at])

    def batches(array):
        yield array

    with pytest.raises(ZeroDivisionError), hloscope.capture(tmp_path) as captured:
        state = collections.namedtuple("State", "params opt_state")(jnp.ones(100), [jnp.ones(200), jnp.ones(1)])
        slotted, lookup, stream = Slotted(), closing_over(jnp.ones(300)), batches(jnp.ones(400))
        slotted.cache, bound, key = jnp.ones(500), functools.partial(print, jnp.ones(600)), jax.random.key(0)
        alias = types.SimpleNamespace(same=jax.device_put(state.params, jax.devices()[0]))
        _ = vars(alias), lookup, stream, bound, key, 1 / 0
    sizes = {name: row.bytes // 4 for name, row in rows_of(captured.analysis).items()}
    assert sizes.get("state.params", 0) + sizes.get("alias.same", 0) == 100
    wanted = {"state.opt_state": 201, "lookup.<closure>.table": 300, "stream.array": 400, "slotted.cache": 500}
    assert (wanted | {"bound": 600, "key": 2}).items() <= sizes.items()


def test_donated_arguments_count_as_before_the_call(tmp_path):
    def run():
        state, update = jnp.ones(MIB), jax.jit(lambda state: state + 1, donate_argnums=0)
        for _ in range(6):
            state = update(state)

    with hloscope.capture(tmp_path) as captured:
        run()
    residency = captured.analysis._explanation.record.resident
    assert rows_of(captured.analysis)["state"].bytes == 4 * MIB and len(set(residency.totals)) == 1
    assert residency.programs[0].added_bytes < MIB


def test_watching_keeps_no_array_alive():
    def run():
        params, x = {"w": jnp.ones((8, 8))}, jnp.ones((8, 8))
        for _ in range(6):
            earlier = weakref.ref(params["w"])
            params, _ = step(params, x)
            assert earlier() is None
        return weakref.ref(params["w"])

    step({"w": jnp.ones((8, 8))}, jnp.ones((8, 8)))
    counts = {}
    gc.disable()
    try:
        with watching(counts):
            assert run()() is None
    finally:
        gc.enable()
    assert len(counts["programs"]["step"]["samples"]) == 6


def test_a_dictionary_from_locals_is_left_alone():
    def run(size):
        settings = locals()
        step({"w": jnp.ones((size, size))}, jnp.ones((size, size)))
        return settings

    with watching({}):
        assert run(8) == {"size": 8}


def test_steps_are_counted_beside_debug_nans_which_keeps_working():
    divide, counts = jax.jit(lambda x: x / x), {}
    with watching(counts):
        with jax.debug_nans(True):
            divide(jnp.ones(2)), divide(jnp.ones(2))
            with pytest.raises(FloatingPointError):
                divide(jnp.zeros(2))
        for _ in range(5):
            divide(jnp.zeros(2))
    assert counts["programs"]["<lambda>"]["calls"] >= 7


def test_a_notebooks_outputs_and_last_traceback_are_named(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    for name in ("last_traceback", "last_value", "last_type", "last_exc"):
        monkeypatch.setattr(sys, name, None, raising=False)
    shell = InteractiveShell(config=Config(HistoryManager={"enabled": False}))
    try:
        shell.extension_manager.load_extension("hloscope")
        shell.run_cell("import jax.numpy as jnp\njnp.ones(4 << 20)", store_history=True)
        shell.run_cell("def attempt():\n    batch = jnp.ones(2 << 20)\n    1 / 0\nattempt()", store_history=True)
        analysis = shell.run_cell_magic("hloscope", "", "small = jnp.ones(4) + 1")
        rows = rows_of(analysis)
        assert (rows["Out[1]"].bytes, rows["sys.last_traceback: batch"].bytes) == (16 * MIB, 8 * MIB)
        assert kinds_of(analysis) == ["output", "traceback"]
        shell.run_cell("%reset -f out\nimport sys, traceback; traceback.clear_frames(sys.last_traceback)")
        assert kinds_of(shell.run_cell_magic("hloscope", "", "small = jnp.ones(4) + 1")) == []
    finally:
        shell.restore_sys_module_state()


@pytest.mark.slow
def test_tensorflows_variables_and_tensors(tmp_path):
    tf = pytest.importorskip("tensorflow")
    with hloscope.capture(tmp_path) as captured:
        weights, x, history = tf.Variable(tf.ones((512, 512))), tf.ones((1024, 512)), []
        forward = tf.function(lambda x: x @ weights, jit_compile=True)
        for _ in range(6):
            history.append(forward(x))
    rows = rows_of(captured.analysis)
    assert (rows["history"].bytes, rows["history"].growth_bytes, rows["weights"].bytes) == (12 * MIB, 2 * MIB, MIB)
    assert rows["history"].source.line == rows["weights"].source.line + 3


def test_a_reshaped_tensor_counts_once_with_its_original(tmp_path):
    tf = pytest.importorskip("tensorflow")
    with hloscope.capture(tmp_path) as captured:
        x = tf.ones((1024, 512))
        views = [x, tf.reshape(x, (512, 1024)), tf.identity(x), x + 1, tf.ones((1024, 512), tf.bool)]
        tf.function(tf.sin, jit_compile=True)(views[1])
    rows = rows_of(captured.analysis)
    assert sum(rows[name].bytes for name in ("x", "views") if name in rows) == 4.5 * MIB


SHARDED = """
    import jax, jax.numpy as jnp
    from jax.sharding import Mesh, NamedSharding, PartitionSpec
    def main():
        x = jax.device_put(jnp.ones((4096, 1024)), NamedSharding(Mesh(jax.devices(), "d"), PartitionSpec("d")))
        history, step = [], jax.jit(lambda x: x + 1)
        for _ in range(6):
            history.append(step(x))
            history[-1].addressable_shards
        raise MemoryError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 4194304 bytes.")
    main()
"""


@pytest.mark.slow
def test_a_failed_script_lists_one_devices_shards(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_force_host_platform_device_count=4")
    (tmp_path / "train.py").write_text(textwrap.dedent(SHARDED))
    result = cli("run", "--json", "-o", tmp_path / "dump", "--", sys.executable, tmp_path / "train.py")
    rows = [(row["name"], row["bytes"], row["growth_bytes"]) for row in json.loads(result.out)["resident"]]
    assert rows == [("history", 24 * MIB, 4 * MIB), ("x", 4 * MIB, 0)]
    assert "--shrink" not in result.err


def test_the_search_needs_only_the_standard_library():
    program = (
        "import sys; sys.path.insert(0, sys.argv[1]); import agent.resident.watcher as w; w.Watcher().finish(None)"
    )
    subprocess.run([sys.executable, "-I", "-S", "-c", program, ROOT / "hloscope" / "runtime"], check=True)


def test_the_watchers_own_frame_is_not_the_line_that_failed():
    log = (
        'Traceback (most recent call last):\n  File "/home/me/train.py", line 13, in main\n    step(x)\n'
        '  File "/src/hloscope/runtime/agent/resident/tf_arrays.py", line 68, in run\n    return original()\n'
        "MemoryError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1024 bytes."
    )
    assert hloscope.read_log(log).failures[0].source == ("/home/me/train.py", 13)
