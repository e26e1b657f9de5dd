import re
import statistics

import pytest
from samples import EXPECTED, SAMPLES, file_of, having, replace_in

import hloscope


@pytest.mark.parametrize("name", having("cause"))
def test_first_finding_names_the_cause_line_and_saving(name):
    expected, first = EXPECTED[name], hloscope.load(SAMPLES / name).findings[0]
    assert first.cause == expected["cause"]
    if "lines" in expected:
        assert first.sources[0].line in expected["lines"]
    if "saving_bytes" in expected:
        assert first.saving_bytes == pytest.approx(expected["saving_bytes"], rel=0.25)


def test_eager_estimate_is_near_the_measured_peak():
    errors = [
        abs(hloscope.load(SAMPLES / name).eager.peak_bytes / EXPECTED[name]["measured_eager_bytes"] - 1)
        for name in having("measured_eager_bytes")
    ]
    assert statistics.median(errors) < 0.05
    assert max(errors) < 0.55


@pytest.mark.parametrize(
    ("name", "verdict"),
    [("gpu_fusion_fan_in", "inflated"), ("gpu_cond_residuals", "depends"), ("gpu_healthy", "not_inflated")],
)
def test_verdict(name, verdict):
    assert hloscope.load(SAMPLES / name).verdict == verdict


@pytest.mark.parametrize("name", ["gpu_fusion_fan_in", "gpu_cond_residuals", "gpu_cond_untaken_branch"])
def test_excess_explains_most_of_the_measured_gap(name):
    gap = EXPECTED[name]["allocated_bytes"] - EXPECTED[name]["measured_eager_bytes"]
    assert 0.8 * gap <= hloscope.load(SAMPLES / name).findings[0].excess_bytes <= 1.01 * gap


def test_a_healthy_program_says_so(cli):
    assert hloscope.load(SAMPLES / "gpu_healthy").findings == []
    assert "healthy" in cli("explain", SAMPLES / "gpu_healthy").out.split("\n", 1)[1]


def test_sharded_program_gets_no_estimate_and_the_reason():
    analysis = hloscope.load(SAMPLES / "cpu_sharded_gather")
    assert (analysis.eager, analysis.verdict) == (None, None)
    assert "sharded over 4 devices" in analysis.notes[-1]


def test_tensorflow_own_files_are_never_a_source(cli):
    shown = cli("explain", SAMPLES / "tf_cond_residuals")
    assert "ops.py" not in shown.out + cli("explain", SAMPLES / "tf_cond_residuals", "--json").out
    assert "XlaMustCompile" not in shown.out
    assert "at cond" in shown.out
    assert "Remedy: Put tf.recompute_grad" in shown.flat


def test_cause_is_found_without_metadata(copy_of):
    folder = copy_of("gpu_cond_residuals")
    for file in folder.glob("*optimizations.txt"):
        file.write_text(re.sub(r", metadata=\{[^}]*\}", "", file.read_text()))
    first = hloscope.load(folder).findings[0]
    assert (first.cause, first.sources) == ("cond_residuals", ())


def test_unknown_opcodes_change_no_figure(copy_of):
    folder = copy_of("gpu_fusion_fan_in")
    replace_in(folder, " tanh(", " brand-new-op(")
    replace_in(folder, ", page 0,", ", page 0, novel 7,")
    analysis = hloscope.load(file_of(folder, "live-range.txt"))
    assert analysis.allocated_bytes == EXPECTED["gpu_fusion_fan_in"]["allocated_bytes"]
    assert analysis.findings[0].cause == "fusion_fan_in"
