"""What must hold for every program, checked on generated ones. To see one: `program_text(seed, Names())`."""

import functools

import pytest
from generated_programs import Names, load_program

import hloscope

SEEDS = range(25)
# Words that the frameworks also use in op names.
WORDS = ("solve", "transpose", "while", "gradients", "dropout", "remat", "cond", "scan", "checkpoint", "jvp", "body")
each_program = pytest.mark.parametrize("seed", SEEDS)


@pytest.fixture(scope="module")
def analyse(tmp_path_factory):
    @functools.cache
    def analyse(seed, names=None):
        function, arguments = load_program(seed, tmp_path_factory.mktemp("generated"), names)
        return hloscope.analyze(function, *arguments)

    return analyse


def figures(analysis):
    findings = [(f.cause, f.bytes, f.excess_bytes, f.saving_bytes) for f in analysis.findings]
    return analysis.allocated_bytes, analysis.peak_bytes, analysis.eager, analysis.verdict, findings


@each_program
def test_findings_never_overlap(analyse, seed):
    analysis = analyse(seed)
    owners, at_peak = analysis._explanation.diagnosis.owners, analysis._explanation.timeline.at_peak
    for position, finding in enumerate(analysis._explanation.findings):
        # Each buffer has one owner, so a finding that also counted another's buffer would exceed its own.
        owned_bytes = sum(size for buffer, size in at_peak.items() if owners.get(buffer) == position)
        holds_buffers = finding.cause not in ("fragmentation", "sequential_loop")
        assert owned_bytes == (finding.bytes if holds_buffers else 0)
    assert sum(finding.bytes for finding in analysis.findings) <= analysis.allocated_bytes


@each_program
def test_figures_stay_within_their_bounds(analyse, seed):
    analysis = analyse(seed)
    assert sum(buffer.bytes for buffer in analysis.live_at_peak) == analysis.peak_bytes <= analysis.allocated_bytes
    for finding in analysis.findings:
        assert 0 <= (finding.saving_bytes or 0) <= analysis.allocated_bytes
        assert 0 <= (finding.excess_bytes or 0) <= finding.bytes


@pytest.mark.slow
@each_program
def test_renaming_changes_no_cause_and_no_figure(analyse, seed):
    names = Names(*(WORDS[(seed + 3 * place) % len(WORDS)] for place in range(len(Names._fields))))
    assert figures(analyse(seed, names)) == figures(analyse(seed))


def test_the_programs_show_many_causes(analyse):
    causes = {finding.cause for seed in SEEDS for finding in analyse(seed).findings}
    assert causes >= {"cond_residuals", "loop_residuals", "fusion_fan_in", "large_intermediate"}


def test_the_names_reach_the_dump(analyse):
    analysis = analyse(0, Names("solve", "remat", "while", "dropout"))
    assert analysis.module == "jit_solve" and analysis.findings[0].sources[0].file.endswith("dropout.py")
    assert any("while" in buffer.op_name for buffer in analysis.live_at_peak)
