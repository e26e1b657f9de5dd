"""An output that cannot be written is an error of its own, and no output costs an input."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from samples import SAMPLES, file_of

import hloscope

DUMP = SAMPLES / "gpu_fusion_fan_in"
needs_full_device = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")


def run(*arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE):
    command = [sys.executable, "-m", "hloscope", *map(str, arguments)]
    return subprocess.run(command, stdout=stdout, stderr=stderr, text=True, timeout=60)


@needs_full_device
@pytest.mark.parametrize("arguments", [["--help"], ["fit", DUMP, "--budget", "1MiB"], ["diff", DUMP, DUMP, "--json"]])
def test_a_full_standard_output_is_not_over_budget(arguments):
    with open("/dev/full", "w") as full:
        done = run(*arguments, stdout=full)
    assert done.returncode == 2 and "No space left" in done.stderr and "Traceback" not in done.stderr


@needs_full_device
def test_a_full_standard_error_keeps_the_status():
    with open("/dev/full", "w") as full:
        assert run("explain", DUMP / "gone", stderr=full).returncode == 2
        assert run("scan", DUMP, "--budget", "16GiB", stderr=full).returncode == 0


def test_a_closed_pipe_costs_no_output_file(tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as pipe:
        done = run("scan", DUMP, "-o", tmp_path / "rows.json", stdout=pipe)
    assert done.returncode == 141 and "Traceback" not in done.stderr
    assert len(json.loads((tmp_path / "rows.json").read_text())["modules"]) == 1


@pytest.mark.parametrize("command", ["timeline", "scan"])
def test_the_record_is_never_replaced(cli, copy_of, tmp_path, command):
    folder, stored = copy_of(DUMP.name), '{"format": 1, "runs": []}'
    assert cli(command, folder, "-o", folder / "hloscope.json").status == 2
    (folder / "hloscope.json").write_text(stored)
    (tmp_path / "link.json").symlink_to(folder / "hloscope.json")
    assert cli(command, folder, "-o", tmp_path / "link.json").status == 2
    assert (folder / "hloscope.json").read_text() == stored
    assert [cli(command, folder, "-o", tmp_path / "hloscope.json").status for _ in range(2)] == [0, 0]


def test_no_input_is_replaced_whatever_its_name(copy_of, tmp_path):
    folder = copy_of(DUMP.name)
    (tmp_path / "train.py").write_text("import jax\n")
    inputs = [
        *folder.glob("module*"),
        tmp_path / "train.py",
        shutil.copy(file_of(folder, "assignment.txt"), tmp_path / "plan.html"),
        shutil.copy(shutil.make_archive(tmp_path / "dump", "gztar", folder), tmp_path / "packed.html"),
    ]
    analysis = hloscope.load(folder)
    for path in inputs:
        with pytest.raises(hloscope.HloscopeError, match="Choose another name"):
            analysis.report(path)


def test_a_bundle_replaces_an_earlier_one_but_not_its_input(tmp_path):
    archive = shutil.make_archive(tmp_path / "dump", "zip", DUMP)
    for subject in (archive, tmp_path, hloscope.load(archive)):
        with pytest.raises(hloscope.HloscopeError, match="the dump itself"):
            hloscope.share(subject, archive)
    for _ in range(2):
        assert hloscope.load(hloscope.share(archive, tmp_path / "bundle.zip").path).findings


def test_a_bundle_and_its_names_are_written_together_or_not_at_all(cli, tmp_path):
    (tmp_path / "bundle.names.json").mkdir()
    assert cli("share", DUMP, "-o", tmp_path / "bundle.zip").status == 2
    assert os.listdir(tmp_path) == ["bundle.names.json"]
