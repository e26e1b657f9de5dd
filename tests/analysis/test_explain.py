import json
import os
import random
import shutil
import subprocess
import sys

import pytest
from samples import EXPECTED, SAMPLES, file_of, make_hostile

import hloscope


def test_answer_leads_and_quotes_the_line(cli):
    shown = cli("explain", SAMPLES / "gpu_fusion_fan_in")
    assert (shown.status, shown.err) == (0, "")
    assert "needs 912 MiB: 3.0 times what eager mode needs (304 MiB, estimated)" in shown.out.splitlines()[1]
    assert "jax_cases.py:73  total = total + jnp.tanh(x @ w)" in shown.out
    assert "11 × f32[16384,1024]" in shown.out
    assert len(shown.out.splitlines()) < 40


def test_analysis_has_an_attribute_for_each_json_key(cli):
    data = json.loads(cli("explain", SAMPLES / "gpu_fusion_fan_in", "--json").out)
    analysis = hloscope.load(SAMPLES / "gpu_fusion_fan_in")
    assert data == analysis.to_dict()
    assert [key for key in data if not hasattr(analysis, key)] == []
    assert data["findings"][0]["sources"][0] == {"file": "/myapp/src/jax_cases.py", "line": 73}


def test_largest_module_is_taken_and_others_can_be_picked(cli, copy_of):
    folder = copy_of("gpu_healthy")
    for file in (SAMPLES / "gpu_fusion_fan_in").iterdir():
        shutil.copy(file, folder / file.name.replace("module_0000", "module_0007"))
    assert "jit_fusion_fan_in (id 7) is the largest of 2 modules" in cli("explain", folder).flat
    assert [hloscope.load(folder, wanted).module for wanted in (0, "0000", "healthy")] == ["jit_healthy"] * 3
    assert hloscope.load(file_of(folder, "jit_healthy.gpu_target_config.pbtxt")).module == "jit_healthy"
    refused = cli("explain", folder, "--module", "nope")
    assert refused.status == 2 and "jit_healthy (id 0)" in refused.err


@pytest.mark.parametrize("command", [["explain"], ["graph", "-o", "x.dot"], ["timeline", "-o", "x.csv"]])
def test_bad_paths_get_one_message(cli, tmp_path, command):
    (tmp_path / "empty").mkdir()
    (tmp_path / "photo.png").write_bytes(b"\x89PNG\0\0")
    for name, cause in (("gone", "no such file"), ("empty", "is empty"), ("photo.png", "not a file of an XLA")):
        refused = cli(*command, tmp_path / name)
        assert (refused.status, refused.out, refused.err.count("\n")) == (2, "", 1)
        assert name in refused.err and cause in refused.err


@pytest.mark.parametrize("name", ["gpu_cond_untaken_branch", "jax0.4_scan_residuals"])
def test_a_cut_file_gives_the_right_figures_or_names_itself(cli, copy_of, name):
    folder, chance = copy_of(name), random.Random(1)
    whole = json.loads(cli("explain", folder, "--json").out)
    refusals = 0
    for file in sorted(folder.glob("*.txt")):
        data = file.read_bytes()
        line_ends = [at + 1 for at, byte in enumerate(data) if byte == 10]
        for size in [0, *chance.sample(range(len(data)), 10), *chance.sample(line_ends, 10)]:
            file.write_bytes(data[:size])
            result = cli("explain", folder, "--json")
            if result.status:
                refusals += 1
                assert (result.status, result.out) == (2, "") and file.name in result.err
            else:
                assert json.loads(result.out) == whole
        file.write_bytes(data)
    assert refusals > 40


def test_unfinished_compilation_shows_what_the_hlo_tells(cli):
    shown = cli("explain", SAMPLES / "gpu_oom_attention")
    assert shown.status == 0
    assert "autotuning" in shown.flat and "HLO alone" in shown.flat and "f32[16,4096,4096]" in shown.flat
    assert hloscope.load(SAMPLES / "gpu_oom_attention").allocated_bytes is None
    assert cli("graph", SAMPLES / "gpu_oom_attention", "-o", "x.svg").status == 2


def test_cache_hit_is_explained(cli, tmp_path):
    shutil.copy(
        file_of(SAMPLES / "gpu_healthy", "after_optimizations.txt"),
        tmp_path / "module_0001.jit_f.after_optimizations.txt",
    )
    assert "JAX_ENABLE_COMPILATION_CACHE=false" in cli("explain", tmp_path).flat


def test_a_cached_large_module_is_not_hidden_by_a_small_one(copy_of):
    folder = copy_of("gpu_healthy")
    cached = folder / "module_0009.jit_big.after_optimizations.txt"
    shutil.copy(file_of(SAMPLES / "gpu_cond_passthrough", "after_optimizations.txt"), cached)
    assert hloscope.load(folder).module == "jit_cond_passthrough"
    shutil.copy(file_of(SAMPLES / "gpu_cond_residuals", "after_optimizations.txt"), cached)
    assert "may be larger: jit_big (id 9)" in hloscope.load(folder).notes[1]


def test_without_the_unoptimised_module_only_eager_is_missing(copy_of):
    folder = copy_of("gpu_cond_residuals")
    file_of(folder, "before_optimizations.txt").unlink()
    analysis = hloscope.load(folder)
    assert analysis.allocated_bytes == EXPECTED["gpu_cond_residuals"]["allocated_bytes"]
    assert (analysis.eager, analysis.findings[0].cause, analysis.findings[0].excess_bytes) == (
        None,
        "cond_residuals",
        None,
    )
    assert analysis.plot().axes and analysis.diagram().source


def test_dump_text_is_not_terminal_markup(cli, copy_of):
    shown = cli("explain", make_hostile(copy_of("gpu_fusion_fan_in"))).out
    assert "=[bold red]<|script><b>" in shown and "\x1b" not in shown


def test_explaining_imports_no_heavy_package():
    script = (
        "import sys; from hloscope.cli.main import main; main(['explain', sys.argv[1], '--json']);"
        "heavy = {'jax', 'tensorflow', 'pandas', 'networkx', 'matplotlib', 'rich'} & set(sys.modules);"
        "sys.exit(str(heavy) if heavy else 0)"
    )
    done = subprocess.run([sys.executable, "-c", script, SAMPLES / "gpu_healthy"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


COUNTING_FORKS = """
import os, sys
from hloscope.analysis.opening import background
from hloscope.cli.main import main
background._WORTH_A_PROCESS_BYTES = 0
os.register_at_fork(before=lambda: print("forked", file=sys.stderr))
if sys.argv[2] == "jax":
    import jax
    jax.numpy.ones(3)
main(["explain", sys.argv[1], "--json"])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs Linux and two cores")
@pytest.mark.parametrize(("beside", "forks"), [("nothing", 1), ("jax", 0)])
def test_a_second_process_changes_no_figure_and_is_not_forked_beside_native_threads(beside, forks):
    dump = SAMPLES / "gpu_cond_residuals"
    done = subprocess.run([sys.executable, "-c", COUNTING_FORKS, dump, beside], capture_output=True, text=True)
    assert done.stderr.count("forked") == forks
    assert json.loads(done.stdout) == hloscope.load(dump).to_dict()
