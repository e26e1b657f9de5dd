"""`hloscope help`, and the pointers to it."""

import re

import pytest
from problem_examples import examples
from samples import ROOT, SAMPLES

import hloscope
from hloscope.causes.catalog import CAUSES


def test_every_entry_has_its_examples_and_their_preambles(cli):
    listed = cli("help").out
    assert [cause for cause in CAUSES if cause not in listed or CAUSES[cause].title not in cli("help", cause).out] == []
    for example in examples():
        printed = cli("help", example.cause).out.splitlines()
        assert [line for line in example.code.splitlines() if line not in printed] == []
    assert "tensorflow" not in cli("help", "padding").out


@pytest.mark.parametrize("command", [("explain", "tpu_padded_table"), ("oom", "../tests/stored/tpu-padding.log")])
def test_a_remedy_points_to_a_command_that_works(cli, command):
    printed = cli(command[0], SAMPLES / command[1]).out
    assert "docs/" not in printed
    assert "tiles of 8 by 128" in cli("help", re.search(r"hloscope help (\w+)", printed)[1]).out


def test_no_message_points_into_a_clone():
    files = (ROOT / "hloscope").rglob("*.py")
    assert [file.name for file in files if "See docs/" in file.read_text(encoding="utf-8")] == []


def test_a_cause_is_taken_as_outputs_spell_it(cli):
    docs = hloscope.load(SAMPLES / "gpu_fusion_fan_in").findings[0].docs
    assert docs == "docs/problems.md#fusion_fan_in"
    assert cli("help", docs).out == cli("help", "[fusion_fan_in]").out == cli("help", "fusion_fan_in").out != ""
    assert cli("help", "diff").out == cli("diff", "--help").out


def test_an_unknown_cause_gets_suggestions(cli):
    result = cli("help", "cond_residual")
    assert result.status == 2 and "Similar names: cond_residuals" in result.err
