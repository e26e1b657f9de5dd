import html
import json
import re
import shutil

import pytest
from samples import EXPECTED, MIB, SAMPLES

import hloscope

BROKEN, FIXED = SAMPLES / "gpu_cond_residuals", SAMPLES / "gpu_cond_residuals_fixed"


@pytest.mark.parametrize("name", ["gpu_cond_residuals", "gpu_fusion_fan_in"])
def test_the_mended_cause_comes_first_and_changes_add_up(name):
    result = hloscope.diff(SAMPLES / name, SAMPLES / f"{name}_fixed")
    assert (result.changes[0].cause, result.changes[0].status) == (EXPECTED[name]["cause"], "went")
    assert sum(change.delta_bytes for change in result.changes) == result.allocated_delta_bytes
    assert result.allocated_delta_bytes == -EXPECTED[name]["saving_bytes"]
    assert [key for key in result.to_dict() if not hasattr(result, key)] == []


def test_shifted_lines_and_renamed_instructions_are_no_change(cli, copy_of):
    folder = copy_of("gpu_cond_residuals")
    for file in folder.glob("*.txt"):
        shifted = re.sub(r" line=(\d+)", lambda found: f" line={int(found[1]) + 5}", file.read_text())
        file.write_text(shifted.replace("wrapped_", "renamed_"))
    data = json.loads(cli("diff", BROKEN, folder, "--json").out)
    assert (data["allocated_delta_bytes"], data["changes"], data["buffers_came"]) == (0, [], [])


@pytest.mark.parametrize(
    ("growth", "status"), [("5%", 1), ("170%", 0), ("1GiB", 1), ("2 GB", 0), ("5", 2), ("lots", 2)]
)
def test_max_growth_sets_the_exit_status(cli, growth, status):
    assert cli("diff", FIXED, BROKEN, "--max-growth", growth).status == status


def test_directories_are_paired_by_function(cli, tmp_path):
    for side, names in (
        ("a", ["cond_residuals", "fusion_fan_in_fixed"]),
        ("b", ["fusion_fan_in", "healthy", "cond_residuals"]),
    ):
        for at, name in enumerate(names):
            shutil.copytree(SAMPLES / f"gpu_{name}", tmp_path / side / str(at))
    result = cli("diff", tmp_path / "a", tmp_path / "b", "--max-growth", "5%", "--json", "-o", tmp_path / "d.png")
    pairs = {
        m["module"]: [size and size // MIB for size in (m["before_bytes"], m["after_bytes"])]
        for m in json.loads(result.out)["modules"]
    }
    assert pairs == {"cond_residuals": [1876, 1876], "fusion_fan_in": [304, 912], "healthy": [None, 128]}
    assert result.status == 1 and "fusion_fan_in has grown" in result.err
    assert (tmp_path / "d.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("other", "message"), [("tf_cond_residuals", "different backends"), ("gpu_healthy", "different programs")]
)
def test_unlike_dumps_are_refused(cli, other, message):
    for command in (["diff"], ["fit", "--budget", "1GiB"]):
        result = cli(*command, BROKEN, SAMPLES / other)
        assert result.status == 2 and message in result.err


def test_sides_are_named_and_rows_agree_with_the_findings(cli):
    result = hloscope.diff(BROKEN, FIXED)
    for side, key in ((result.before, "before_bytes"), (result.after, "after_bytes")):
        rows = {change.cause: getattr(change, key) for change in result.changes if getattr(change, key)}
        assert rows == {finding.cause: finding.bytes for finding in side.findings}
    for text in (
        cli("diff", BROKEN, FIXED).flat,
        " ".join(html.unescape(re.sub("<[^>]*>", " ", result.report())).split()),
    ):
        assert re.search(r"A \(before\) 1,876 MiB .*gpu_cond_residuals .*B \(after\) 716 MiB .*_fixed", text)
        assert "B less A finding in A finding in B what line" in text
        assert "none - 260 MiB Activations wait" in text and "260 MiB of it were at A's peak already" in text
