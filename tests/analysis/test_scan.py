import csv
import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pandas
import pytest
from samples import EXPECTED, SAMPLES, file_of, replace_in

import hloscope
from hloscope.analysis.scanning import modules as scanning
from hloscope.analysis.scanning.workers import Workers


def different_modules(folder, count):
    texts = {file.name: file.read_text() for file in (SAMPLES / "gpu_fusion_fan_in").glob("*.txt")}
    for number in range(count):
        for name, text in texts.items():
            renamed = name.replace("0000", f"{number:04}")
            (folder / renamed).write_text(text.replace("jit_fusion_fan_in", f"jit_f{number}"))
    return folder


@pytest.mark.slow
def test_scan_agrees_with_explain():
    frame = hloscope.scan(SAMPLES)
    assert len(frame) >= len(EXPECTED)
    for row in frame[frame.error.isna()].itertuples():
        analysis = hloscope.load(row.path)
        assert (row.allocated_bytes, row.peak_bytes) == (analysis.allocated_bytes, analysis.peak_bytes)
        assert row.cause == (analysis.findings[0].cause if analysis.findings else None)
    with ThreadPoolExecutor(2) as executor:
        pandas.testing.assert_frame_equal(hloscope.scan([SAMPLES, SAMPLES / "gpu_healthy"], executor=executor), frame)


def test_copies_are_analysed_once_and_failures_become_rows(cli, tmp_path, monkeypatch):
    for host in "abc":
        shutil.copytree(SAMPLES / "gpu_fusion_fan_in", tmp_path / host)
    os.truncate(file_of(tmp_path / "c", "live-range.txt"), 100)
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    (tmp_path / "broken.zip").write_text("no archive")
    read = []
    monkeypatch.setattr(
        scanning, "read_dump", lambda module, real=scanning.read_dump: read.append(module) or real(module)
    )
    result = cli("scan", tmp_path, "-j", "1", "--budget", "900MiB")
    assert (result.status, len(read)) == (1, 2)
    assert "4 modules" in result.out and "1 distinct, 2 failed" in result.out and "(and 1 identical)" in result.out
    rows = json.loads(cli("scan", tmp_path, "--json").out)["modules"]
    assert [bool(row["error"]) for row in rows] == [False, False, True, True]
    assert rows[1]["same_as"] == rows[0]["path"] and rows[1]["peak_bytes"] == rows[0]["peak_bytes"]
    assert cli("scan", tmp_path, "--budget", "1GiB").status == 0
    assert cli("scan", tmp_path / "c").status == cli("scan", tmp_path / "gone").status == 2


def test_outputs_keep_names_as_text(cli, copy_of, tmp_path):
    folder = copy_of("gpu_fusion_fan_in")
    replace_in(folder, "jit_fusion_fan_in", "=cmd|<b>")
    for name in ("s.csv", "s.parquet", "s.json", "s.html"):
        assert cli("scan", folder, "-o", tmp_path / name).status == 0
    (row,) = csv.DictReader((tmp_path / "s.csv").read_text().splitlines())
    assert (row["module"], int(row["allocated_bytes"])) == (
        "'=cmd|<b>",
        EXPECTED["gpu_fusion_fan_in"]["allocated_bytes"],
    )
    assert pandas.read_parquet(tmp_path / "s.parquet").module.item() == "=cmd|<b>"
    assert json.loads((tmp_path / "s.json").read_text())["modules"][0]["cause"] == "fusion_fan_in"
    assert '<a href="s_reports/1.html">=cmd|&lt;b&gt;</a>' in (tmp_path / "s.html").read_text()
    assert (tmp_path / "s_reports" / "1.html").exists()


@pytest.mark.slow
def test_recompiled_functions_are_reported_and_bucketing_mends_it(cli, tmp_path):
    import jax
    import numpy

    def score(x, w):
        return jax.numpy.tanh(x[:, None] * w).sum()

    for name, sizes in (("ragged", range(9, 14)), ("bucketed", [16] * 5)):
        with hloscope.capture(tmp_path / name):
            for size in sizes:
                jax.jit(score)(jax.numpy.ones(size) + 1, numpy.ones(4, "float32"))
    (found,) = json.loads(cli("scan", tmp_path, "--json").out)["recompiled"]
    assert (found["module"], sorted(found["shapes"])) == ("jit_score", sorted(f"f32[{size}]" for size in range(9, 14)))
    assert "ragged" in found["directories"][0] and "what varied" in cli("scan", tmp_path).out


def test_ctrl_c_keeps_the_rows_so_far(cli, tmp_path, monkeypatch):
    def interrupted(jobs, real=scanning._rows):
        if jobs[0][0].number >= 5:
            raise KeyboardInterrupt
        return real(jobs)

    monkeypatch.setattr(scanning, "_rows", interrupted)
    result = cli("scan", different_modules(tmp_path, 9), "-j", "1", "-o", tmp_path / "rows.csv")
    assert result.status == 130 and len(pandas.read_csv(tmp_path / "rows.csv")) == 5


def test_only_the_item_that_kills_its_worker_fails():
    pool = Workers(2, None)
    results = dict(
        pool.map(lambda batch: [os._exit(1) if item == 3 else -item for item in batch], range(8), lambda item: item)
    )
    pool.close()
    assert "worker died" in results.pop(3)
    assert results == {item: -item for item in range(8) if item != 3}


CLUSTER = """
import os, sys, time
from distributed import Client, LocalCluster
cluster = LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
with cluster, Client(cluster) as client:
    print(cluster.scheduler_address, flush=True)
    while not (busy := [worker for worker, tasks in client.processing().items() if len(tasks) > 1]):
        time.sleep(0.02)
    print(client.run(os.getpid)[busy[0]], flush=True)
    sys.stdin.read()
"""


@pytest.mark.slow
def test_dask_cluster_with_a_worker_killed_on_the_way(tmp_path):
    (tmp_path / "dumps").mkdir()
    archive = shutil.make_archive(tmp_path / "packed", "zip", different_modules(tmp_path / "dumps", 300))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", CLUSTER], stderr=subprocess.DEVNULL, **pipes) as cluster:
        try:
            address = cluster.stdout.readline().strip()
            command = [sys.executable, "-m", "hloscope", "scan", archive, "--json", "--scheduler", address]
            with subprocess.Popen(command, **pipes) as scan:
                os.kill(int(cluster.stdout.readline()), signal.SIGKILL)
                assert scan.poll() is None
                rows = json.loads(scan.communicate(timeout=200)[0])["modules"]
        finally:
            cluster.stdin.close()
    assert [(row["allocated_bytes"], row["error"]) for row in rows] == [
        (EXPECTED["gpu_fusion_fan_in"]["allocated_bytes"], None)
    ] * 300


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_scheduler_without_workers_is_not_waited_for_in_silence(cli, monkeypatch):
    from distributed import LocalCluster

    monkeypatch.setattr("hloscope.analysis.scanning.workers._SECONDS_BETWEEN_LOOKS", 0.1)
    with LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster:
        result = cli("scan", SAMPLES / "gpu_healthy", "--scheduler", cluster.scheduler_address, "--wait", 1)
    assert result.status == 2 and "Waiting for one" in result.err and "no workers for 1 s" in result.err


@pytest.mark.parametrize("workers", [0, -1])
def test_a_bad_worker_count_is_refused(workers):
    with pytest.raises(hloscope.HloscopeError, match="1 or more"):
        hloscope.scan(SAMPLES, workers=workers)
