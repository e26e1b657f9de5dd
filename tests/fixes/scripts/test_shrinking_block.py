import functools
import json
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import pjit
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import hloscope
from hloscope.fixes.scripts import session

BUDGET = 1 << 20


def make_step(**options):
    def step(w, x):
        loss, gradient = jax.value_and_grad(lambda w: jnp.mean(jnp.sin(jnp.tanh(x @ w) @ w.T) ** 2))(w)
        return w - gradient, loss

    return jax.jit(step, **options)


def arguments(rows=1024):
    draw = np.random.default_rng(0).normal
    return jnp.asarray(draw(size=(8, 512)) / 20, "float32"), jnp.asarray(draw(size=(rows, 8)), "float32")


def temporary_bytes(compiled):
    return compiled.memory_analysis().temp_size_in_bytes


def assert_equal(found, wanted):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-6), found, wanted)


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    path = tmp_path_factory.mktemp("plan") / "plan.json"
    given = arguments()
    with hloscope.shrinking(BUDGET) as steps:
        make_step().lower(*given).compile()
    steps.save(path)
    return path


def test_a_step_that_does_not_fit_is_rewritten_once_and_only_inside_the_block(capfd):
    step, given, original = make_step(), arguments(), pjit._pjit_lower
    wanted = step(*given)
    with hloscope.shrinking(BUDGET):
        threads = [threading.Thread(target=step, args=given) for _ in range(2)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        assert_equal(step(*given), wanted)
        compiled = make_step().lower(*given).compile()  # a second trace, compiled ahead of time
        assert_equal(compiled(*given), wanted)
    assert temporary_bytes(compiled) < BUDGET < temporary_bytes(step.lower(*given).compile())
    assert capfd.readouterr().err.count("Searching for edits") == 1
    assert pjit._pjit_lower is original


def test_a_step_that_fits_is_not_touched_and_later_calls_never_reach_python(capfd, monkeypatch):
    step, given = make_step(), arguments()
    wanted = temporary_bytes(step.lower(*given).compile())
    with hloscope.shrinking("16MiB") as steps:
        step(*given)
        assert temporary_bytes(step.lower(*given).compile()) == wanted
        monkeypatch.setattr(pjit, "_run_python_pjit", None)
        step(*given)
    assert [plan.edits for plan in steps.plans] == [()] and capfd.readouterr().err == ""


def test_a_plan_is_applied_with_no_search_to_new_shapes_too_and_donation_holds(plan, monkeypatch):
    monkeypatch.setattr(session, "search", None)
    for rows in (1024, 1000):
        wanted, (w, x) = make_step()(*arguments(rows)), arguments(rows)
        with hloscope.shrinking(plan=plan):
            step = make_step(donate_argnums=0)
            assert temporary_bytes(step.lower(w, x).compile()) < BUDGET
            assert_equal(step(w, x), wanted)
        assert w.is_deleted()


def test_a_scripts_plan_serves_shrink_too(plan):
    assert hloscope.shrink(make_step(), *arguments(), plan=plan).after.allocated_bytes < BUDGET


def test_a_plan_for_another_program_of_the_same_name_is_an_error(plan):
    def step(w):
        return jax.grad(lambda w: jnp.sum(jnp.cos(w)))(w)

    with pytest.raises(hloscope.HloscopeError, match="step: the plan is for another"), hloscope.shrinking(plan=plan):
        jax.jit(step)(jnp.ones(4))


def test_results_stay_sharded_as_the_compiler_would_leave_them():
    rows = NamedSharding(Mesh(np.array(jax.devices()), ("rows",)), PartitionSpec("rows"))
    nearest = jax.jit(lambda x, y: jnp.sort(x @ y.T)[:, -4:])
    given = jax.device_put(arguments()[1], rows), arguments()[1]
    wanted = nearest(*given)
    with hloscope.shrinking("512KiB") as steps:
        found = nearest(*given)
    assert any(plan.edits for plan in steps.plans) and found.sharding.is_equivalent_to(wanted.sharding, 2)
    assert_equal(found, wanted)


def test_each_pmap_is_known_by_its_functions_name():
    def train(w, x, rate):
        return w - rate * jax.lax.pmean(jax.grad(evaluate)(w, x), "d")

    def evaluate(w, x):
        return jnp.mean(jnp.sin(jnp.tanh(x @ w) @ w.T) ** 2)

    w, x = (each[None] for each in arguments())
    mapped = jax.pmap(functools.partial(train, rate=0.5), "d")
    wanted = mapped(w, x)
    with hloscope.shrinking("4MiB") as steps:
        assert_equal(mapped(w, x), wanted)
        jax.pmap(evaluate)(w, x)
    assert [(plan.name, bool(plan.edits)) for plan in steps.plans] == [("train", True), ("evaluate", False)]


def test_effects_and_refs_happen_once_for_each_call():
    seen, total, (_, x) = [], jax.new_ref(jnp.zeros(())), arguments()

    @jax.jit
    def step(total, x):
        jax.debug.callback(seen.append, x[0, 0])
        total[...] += jnp.sort(x @ x.T)[:, -2].sum()

    with hloscope.shrinking(BUDGET) as steps:
        step(total, x), step(total, x)
        jax.effects_barrier()
    assert any(plan.edits for plan in steps.plans) and len(seen) == 2
    assert_equal(total[...], 2 * np.sort(np.asarray(x) @ np.asarray(x).T)[:, -2].sum())


def test_the_default_budget_is_the_pool_less_the_other_arrays(monkeypatch, capfd):
    from hloscope.fixes.scripts import jax_shrinking
    from hloscope.runtime.jax.outline import arrays_on, local_bytes

    given, other = arguments(), jnp.ones(16 << 20, "uint8")
    pool_bytes = sum(map(local_bytes, arrays_on(jax.devices()[0]))) + BUDGET
    monkeypatch.setattr(jax_shrinking, "pool_of", lambda device: pool_bytes)
    with hloscope.shrinking():
        assert temporary_bytes(make_step().lower(*given).compile()) < BUDGET
    other.delete()
    with hloscope.shrinking():
        assert temporary_bytes(make_step().lower(*given).compile()) > BUDGET
    assert capfd.readouterr().err.count("the pool has") == 1


def test_if_the_arguments_alone_are_too_large_it_says_so_without_a_search(monkeypatch, capfd):
    monkeypatch.setattr(session, "search", None)
    given = arguments()
    with hloscope.shrinking("32KiB"):
        found = make_step()(*given)
    said = " ".join(capfd.readouterr().err.split())
    assert "No edit can make it fit" in said and "Arguments, outputs and constants alone take" in said
    assert_equal(found, make_step()(*given))


def test_if_hloscope_fails_the_step_runs_unchanged_and_the_output_says_why(monkeypatch, capfd):
    monkeypatch.setattr(session, "search", lambda *args, **kwargs: 1 / 0)
    given = arguments()
    with hloscope.shrinking(BUDGET):
        found = make_step()(*given)
    assert "step runs unchanged: hloscope failed (ZeroDivisionError" in capfd.readouterr().err
    assert_equal(found, make_step()(*given))


def test_a_job_of_several_processes_needs_a_plan(monkeypatch, capfd):
    given = arguments()
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    with hloscope.shrinking(BUDGET):
        assert temporary_bytes(make_step().lower(*given).compile()) > BUDGET
    assert "give it to each process with --plan" in capfd.readouterr().err


def test_ctrl_c_in_the_search_reaches_the_script_and_leaves_nothing(monkeypatch, tmp_path):
    from hloscope.fixes.jax.problem import JaxProblem

    def interrupt(*args):
        raise KeyboardInterrupt

    given = arguments()
    monkeypatch.setattr(JaxProblem, "compile", interrupt)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(KeyboardInterrupt), hloscope.shrinking(BUDGET) as steps:
        make_step()(*given)
    assert steps.plans == [] and list(tmp_path.iterdir()) == []


def test_a_saved_plan_marks_each_step_with_its_structure(plan):
    (step,) = json.loads(plan.read_text())["steps"]
    assert step["name"] == "step" and len(step["structure"]) == 16
