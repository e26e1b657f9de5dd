"""An eager estimate leaves out a TPU's padding, so padding must not count against compiling."""

from dataclasses import replace

import pytest
from samples import MIB, SAMPLES

import hloscope
from hloscope.render import verdicts


def test_padding_is_no_excess_over_eager(cli):
    analysis = hloscope.load(SAMPLES / "tpu_padded_table")
    assert (analysis.verdict, analysis.findings[0].excess_bytes) == (None, None)
    # Two arrays of 128 MiB hold 2.25 MiB each, and two of 3 MiB do too.
    for text in (repr(analysis), analysis.report(), analysis.diagram().source, analysis.plot().get_suptitle()):
        assert "of which 253 MiB is padding" in text and "times what eager" not in text and "over eager" not in text
    assert "12 MiB (without padding)" in cli("scan", SAMPLES / "tpu_padded_table").flat


@pytest.mark.parametrize(
    ("kind", "eager_mib", "verdict", "words"),
    [
        ("measured", 12, "inflated", "262 MiB: 21.8 times"),
        ("estimated", 3, "inflated", "The rest is 3.0 times"),
        ("estimated", 200, "not_inflated", "253 MiB is padding to whole tiles."),
    ],
)
def test_a_verdict_stands_if_it_holds_with_and_without_padding(kind, eager_mib, verdict, words):
    explanation = hloscope.load(SAMPLES / "tpu_padded_table")._explanation
    run = replace(explanation.eager.cheapest, live_bytes=[eager_mib * MIB])
    explanation = replace(explanation, eager=replace(explanation.eager, kind=kind, cheapest=run, heaviest=run))
    assert explanation.verdict == verdict and words in verdicts.headline(explanation)


def test_a_tpu_program_with_little_padding_keeps_its_comparison():
    analysis = hloscope.load(SAMPLES / "tpu_scan_residuals")
    assert (analysis.verdict, analysis.findings[0].excess_bytes) == ("not_inflated", 0)
    assert "padding" not in repr(analysis)
