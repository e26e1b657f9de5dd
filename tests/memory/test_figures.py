"""Inputs that could give a confident, wrong figure or finding."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from samples import EXPECTED, MIB, SAMPLES, file_of, replace_in

import hloscope


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, "float32")


def causes(fn, *args):
    return [finding.cause for finding in hloscope.analyze(fn, *args).findings]


def recolour_heap(folder, color):
    plan = file_of(folder, "buffer-assignment.txt")
    text, count = re.subn(r"(size \d+),(.* preallocated-temp)", rf"\1, color {color},\2", plan.read_text())
    assert count == 1
    plan.write_text(text)


def keep_only_hlo_and_allocations(folder):
    for file in folder.iterdir():
        if not file.name.endswith(("after_optimizations.txt", "buffer-assignment.txt")):
            file.unlink()


class TestMemorySpaces:
    def test_collective_memory_counts_on_eight_gpus(self, cli):
        folder = SAMPLES / "gpu8_replicated_adam"
        stated = re.search(r"Total bytes used: (\d+)", file_of(folder, "values.txt").read_text())
        analysis = hloscope.load(folder)
        assert analysis.allocated_bytes == pytest.approx(int(stated[1]), abs=4096)  # XLA counts thread-local bytes too
        assert sum(buffer.bytes for buffer in analysis.live_at_peak) == analysis.peak_bytes > 3000 * MIB
        assert hloscope.scan([folder]).allocated_bytes[0] == analysis.allocated_bytes
        assert cli("fit", folder, "--budget", "3GiB").status == 1

    @pytest.mark.parametrize("color", [1, 2, 7])
    def test_a_heap_on_the_card_changes_no_figure(self, copy_of, color):
        folder = copy_of("gpu_fusion_fan_in")
        expected = hloscope.load(folder).to_dict()
        recolour_heap(folder, color)
        assert hloscope.load(folder).to_dict() == expected

    def test_the_same_colour_is_not_device_memory_on_a_tpu(self):
        analysis = hloscope.load(SAMPLES / "tpu_padded_table")
        assert 1 in [space["color"] for space in analysis.other_spaces]
        assert analysis.allocated_bytes == EXPECTED["tpu_padded_table"]["allocated_bytes"]

    def test_an_unknown_colour_is_named_and_nothing_is_promised(self, copy_of, cli):
        folder = copy_of("gpu_fusion_fan_in")
        recolour_heap(folder, 9)
        shown = cli("explain", folder)
        assert "in memory space 9" in shown.out.splitlines()[1]
        assert "healthy" not in shown.out
        assert hloscope.load(folder).verdict is None
        assert hloscope.fit(folder, budget="80GiB").fits is None
        assert cli("fit", folder, "--budget", "80GiB").status == 1
        assert "memory space 9" in hloscope.scan([folder]).error[0]

    @pytest.mark.parametrize("color", ["", " color 1,"])
    def test_an_empty_allocation_is_ordinary(self, copy_of, color):
        plan = file_of(copy_of("tpu_padded_table"), "buffer-assignment.txt")
        text = plan.read_text()
        number = len(re.findall("^allocation ", text, re.M))
        plan.write_text(f"{text.rstrip()}\nallocation {number}: size 0,{color} preallocated-temp:\n")
        assert hloscope.load(plan).allocated_bytes == EXPECTED["tpu_padded_table"]["allocated_bytes"]


class TestCompleteness:
    @pytest.mark.parametrize("opcode", ["all-gather", "brand-new-op"])
    def test_a_cut_plan_is_never_read_as_a_small_one(self, copy_of, opcode):
        folder = copy_of("cpu_sharded_gather")
        keep_only_hlo_and_allocations(folder)
        replace_in(folder, " all-gather(", f" {opcode}(")
        plan, whole = file_of(folder, "buffer-assignment.txt"), hloscope.load(folder)
        lines = plan.read_text().splitlines(keepends=True)
        for kept in range(1, len(lines)):
            plan.write_text("".join(lines[:kept]))
            try:
                cut = hloscope.load(folder)
            except hloscope.HloscopeError:
                continue
            assert (cut.allocated_bytes, cut.peak_bytes) == (whole.allocated_bytes, whole.peak_bytes)

    @pytest.mark.parametrize("name", [name for name in EXPECTED if "allocated_bytes" in EXPECTED[name]])
    def test_a_whole_plan_needs_no_other_file(self, copy_of, name):
        folder = copy_of(name)
        keep_only_hlo_and_allocations(folder)
        assert hloscope.load(folder).allocated_bytes == EXPECTED[name]["allocated_bytes"]

    def test_calls_that_double_at_each_level_are_not_inlined(self, tmp_path):
        lines = ["HloModule jit_f", "", "c0 {", "  p = f32[8] parameter(0)"]
        lines += ['  ROOT r = f32[8] sine(p), metadata={op_name="sin"}', "}"]
        for level in range(1, 41):
            lines += [f"{'ENTRY ' if level == 40 else ''}c{level} {{", "  p = f32[8] parameter(0)"]
            lines += [f"  {name} = f32[8] call(p), to_apply=c{level - 1}" for name in ("q", "ROOT r")] + ["}"]
        (tmp_path / "f.txt").write_text("\n".join(lines) + "\n")
        assert "inline to more than 2,000,000" in hloscope.load(tmp_path).notes[-1]


class TestOnlyWhatTheInputShows:
    def test_without_metadata_there_is_no_eager_estimate(self, tmp_path):
        step = jax.grad(lambda w, x: jnp.sin(jnp.sin(x @ w) @ w).sum())
        options = {"xla_dump_to": str(tmp_path), "xla_dump_disable_metadata": True}
        jax.jit(step).lower(f32(64, 64), f32(4096, 64)).compile(options)
        analysis = hloscope.load(tmp_path)
        assert (analysis.eager, analysis.verdict) == (None, None)
        assert "xla_dump_disable_metadata" in analysis.notes[-1]

    def test_stack_frames_do_not_make_a_module_jax(self, copy_of):
        folder = copy_of("gpu_healthy")
        replace_in(folder, "jit_healthy", "SyncTensorsGraph.5")
        replace_in(folder, "jit(healthy)/", "aten__")
        analysis = hloscope.load(folder)
        assert (analysis.framework, analysis.eager) == (None, None)

    @pytest.mark.parametrize(
        ("target", "backend"), [("__cublas$gemm", "gpu"), ("__onednn$matmul", "cpu"), ("mine", None)]
    )
    def test_a_lone_module_is_known_by_its_calls(self, tmp_path, target, backend):
        (tmp_path / "pasted.txt").write_text(
            "HloModule cluster_0__XlaCompiledKernel_true_.1\n\nENTRY main {\n  a = f32[64,64] parameter(0)\n"
            f'  ROOT g = f32[64,64] custom-call(a, a), custom_call_target="{target}"\n}}\n'
        )
        analysis = hloscope.load(tmp_path)
        assert (analysis.framework, analysis.backend) == ("tensorflow", backend)
        assert "JAX_" not in repr(analysis) and "never finished" not in repr(analysis)

    def test_a_few_bytes_are_not_inflation(self):
        def walk(x):
            return lax.scan(lambda c, _: (jnp.sin(c), None), x, None, length=9)[0]

        analysis = hloscope.analyze(walk, f32())
        assert analysis.allocated_bytes > 1.5 * analysis.eager.worst_peak_bytes
        assert analysis.verdict == "not_inflated"


class TestLoops:
    @pytest.mark.parametrize("dtype", ["float32", "int32"])
    def test_a_bound_on_a_value_is_not_a_trip_count(self, dtype):
        def doubling(x):
            return lax.while_loop(lambda v: v < 100000, lambda v: v * 2, x)

        assert causes(doubling, jax.ShapeDtypeStruct((), dtype)) == []

    @pytest.mark.parametrize(("start", "stride", "trips"), [(0, 1, "9,000"), (1000, 4, "2,000"), (8990, 1, None)])
    def test_a_counter_is_recognised_where_xla_states_no_count(self, tmp_path, start, stride, trips):
        def count(x):
            return lax.while_loop(lambda s: s[0] < 9000, lambda s: (s[0] + stride, jnp.sin(s[1])), (start, x))

        jax.jit(count).lower(f32(64, 64)).compile({"xla_dump_to": str(tmp_path)})
        replace_in(tmp_path, "known_trip_count", "hidden")
        stated = [re.search(r"makes (\S+) trips", finding.summary)[1] for finding in hloscope.load(tmp_path).findings]
        assert stated == ([trips] if trips else [])

    @pytest.mark.parametrize("name", ["solve", "searchsorted", "integrate"])
    def test_a_loop_is_the_users_whatever_its_function_is_called(self, name):
        def inner(x):
            return lax.scan(lambda c, _: (jnp.sin(c), None), x, None, length=5000)[0]

        inner.__name__ = name
        assert causes(lambda x: jax.jit(inner)(x) + 1, f32(8)) == ["sequential_loop"]

    def test_a_loop_inside_jax_is_not_the_users(self):
        assert "sequential_loop" not in causes(lambda a, b: jnp.linalg.solve(a, b) + 1, f32(600, 600), f32(600))

    def test_a_function_named_after_an_op_is_still_the_users(self, tmp_path):
        def log_prob(x):
            return jnp.log(x).sum()

        for rows in (8, 9, 10):
            for fn in (log_prob, jnp.negative):
                jax.jit(fn).lower(f32(rows)).compile({"xla_dump_to": str(tmp_path)})
        table = hloscope.scan([tmp_path])
        assert set(table[table.recompiled].module) == {"jit_log_prob"}


class TestSelects:
    @staticmethod
    def batched(one):
        return causes(lambda w, xs: jax.vmap(lambda x: one(w, x))(xs), f32(256, 256), f32(16, 256, 256))

    @pytest.mark.parametrize(
        "one",
        [
            lambda w, x: jnp.tanh(jnp.take(w, x[0].astype("int32"), axis=0) @ w).sum(),
            lambda w, x: (jnp.tril(x @ w) @ w).sum(),
            lambda w, x: (lax.select(x[0, 0] > 0, x @ w, w @ x) @ w).sum(),
            lambda w, x: lax.while_loop(lambda v: v.sum() < 9, lambda v: jnp.tanh(v @ w) @ w, x).sum(),
        ],
        ids=["take", "tril", "select", "while"],
    )
    def test_a_select_is_not_a_conditional(self, one):
        assert "cond_as_select" not in self.batched(one)

    def test_a_conditional_is(self):
        def one(w, x):
            return lax.cond(x[0, 0] > 0, lambda: jnp.sort(x @ w) @ w, lambda: x).sum()

        assert "cond_as_select" in self.batched(one)
