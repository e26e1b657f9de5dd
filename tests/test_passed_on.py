"""Dumps as people keep and pass them on give the result of the clean ones."""

import bz2
import functools
import gzip
import http.server
import io
import lzma
import os
import random
import shutil
import tarfile
import threading
import zipfile

import fsspec
import pytest
import zstandard
from samples import SAMPLES, file_of

import hloscope
from hloscope.dumps import text

NAME = "gpu_cond_untaken_branch"


def figures(path, **options):
    data = hloscope.load(path, **options).to_dict()
    return {key: value for key, value in data.items() if key not in ("path", "notes")}


@pytest.fixture(scope="module")
def clean():
    return figures(SAMPLES / NAME)


CHANGES = {
    "crlf": lambda name, data: (name, data.replace(b"\n", b"\r\n")),
    "bom": lambda name, data: (name, b"\xef\xbb\xbf" + data),
    "utf-16": lambda name, data: (name, data.decode().replace("\n", "\r\n").encode("utf-16")),
    "trailing spaces": lambda name, data: (name, data.replace(b"\n", b"  \n")),
    "no last newline": lambda name, data: (name, data.rstrip()),
    "downloaded twice": lambda name, data: (name.replace(".txt", " (1).txt"), data),
    "timestamp": lambda name, data: (f"1766650000123456.{name}", data),
    "renamed": lambda name, data: (f"{len(data)}.log", data),
    "gzip": lambda name, data: (f"{name}.gz", gzip.compress(data)),
    "bzip2": lambda name, data: (f"{name}.bz2", bz2.compress(data)),
    "xz": lambda name, data: (f"{name}.xz", lzma.compress(data)),
    "zstd": lambda name, data: (f"{name}.zst", zstandard.compress(data)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_files_read_the_same(tmp_path, clean, change):
    for file in (SAMPLES / NAME).glob("*.txt"):
        name, data = CHANGES[change](file.name, file.read_bytes())
        (tmp_path / name).write_bytes(data)
        (tmp_path / f"._{name}").write_bytes(b"\0\5\26\7")
    hlo = file_of(SAMPLES / NAME, "before_optimizations.txt").read_bytes()
    (tmp_path / "module_0000.jit_cond_untaken_branch.0003.simplify.after_cse.before_dce.txt").write_bytes(hlo[:99])
    assert figures(tmp_path) == figures(tmp_path / name) == clean


def test_renamed_files_of_two_modules_find_each_other(tmp_path, clean):
    for file in [*(SAMPLES / NAME).glob("*.txt"), *(SAMPLES / "gpu_fusion_fan_in").glob("*.txt")]:
        shutil.copy(file, tmp_path / f"{file.stat().st_size}.txt")
    assert figures(tmp_path) == clean
    assert figures(tmp_path, module="fusion_fan_in") == figures(SAMPLES / "gpu_fusion_fan_in")


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "xztar"])
def test_archives(cli, tmp_path, clean, kind):
    archive = shutil.make_archive(tmp_path / "dump", kind, SAMPLES, NAME)
    assert figures(archive) == figures(tmp_path) == clean
    assert hloscope.load(archive).path.startswith(f"{archive}/{NAME}/module_")
    os.truncate(archive, os.path.getsize(archive) // 3)
    assert (cut := cli("explain", archive)).status == 2 and archive in cut.err


def test_an_archive_cannot_write_outside_its_folder(tmp_path, clean):
    with tarfile.open(tmp_path / "dump.tar", "w") as archive:
        link = tarfile.TarInfo("link")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
        archive.addfile(link)
        for name in (f"../../../../../..{tmp_path}/escaped.txt", f"{tmp_path}/escaped.txt", "link/escaped.txt"):
            archive.addfile(tarfile.TarInfo(name), io.BytesIO())
        archive.add(SAMPLES / NAME, "../dump")
    assert figures(tmp_path / "dump.tar") == clean
    assert [file.name for file in tmp_path.iterdir()] == ["dump.tar"]


def test_a_dump_printed_to_standard_output(tmp_path, clean):
    parts = (
        f"*** Begin {f.name} ***\n{f.read_text()}\n*** End {f.name} ***\nloss 0.5\n"
        for f in (SAMPLES / NAME).glob("*.txt")
    )
    (tmp_path / "stdout.log").write_text("starting\n" + "".join(parts))
    assert figures(tmp_path / "stdout.log") == figures(tmp_path) == clean


def test_memory_urls(cli, clean):
    fsspec.filesystem("memory").put(str(SAMPLES / NAME), "/bucket/host-0", recursive=True)
    one = file_of(SAMPLES / NAME, "live-range.txt").name
    assert figures("memory://bucket") == figures(f"memory://bucket/host-0/{one}") == clean
    assert hloscope.scan("memory://bucket").path[0].startswith("memory://bucket/host-0/")
    assert cli("explain", "memory://nowhere").status == cli("explain", "nonsense://x").status == 2


def test_loopback_server(cli, tmp_path, clean):
    shutil.make_archive(tmp_path / "packed", "zip", shutil.copytree(SAMPLES / NAME, tmp_path / "a dump"))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            assert figures(f"{url}/packed.zip") == figures(f"{url}/a%20dump/") == clean
            assert cli("explain", f"{url}/gone.zip").status == 2
        finally:
            server.shutdown()


@pytest.mark.parametrize("suffix", ["r_optimizations.txt", "assignment.txt", "values.txt", "live-range.txt"])
def test_two_runs_are_never_joined_in_silence(cli, copy_of, suffix):
    folder = copy_of("gpu_cond_residuals")
    other = file_of(SAMPLES / "gpu_cond_residuals_fixed", suffix)
    shutil.copy(other, folder / other.name.replace(".txt", " (1).txt"))
    assert "more than one run" in cli("explain", folder).flat
    (folder / other.name.replace(".txt", " (1).txt")).replace(folder / other.name)
    assert (result := cli("explain", folder)).status == 2 and "run" in result.err


def test_an_assignment_alone_gives_what_it_holds(cli, tmp_path, clean):
    shutil.copy(file_of(SAMPLES / NAME, "assignment.txt"), tmp_path / "plan.txt")
    analysis = hloscope.load(tmp_path / "plan.txt")
    assert (analysis.allocated_bytes, analysis.peak_bytes) == (clean["allocated_bytes"], None)
    assert "f32[16384,16384]" in cli("explain", tmp_path).out
    shutil.copy(file_of(SAMPLES / "jax0.4_scan_residuals", "assignment.txt"), tmp_path / "plan.txt")
    assert hloscope.load(tmp_path).peak_bytes == hloscope.load(SAMPLES / "jax0.4_scan_residuals").peak_bytes


def test_limits_refuse_clearly(cli, tmp_path, monkeypatch):
    file = tmp_path / "module_0000.m.before_optimizations.txt"
    file.write_bytes(gzip.compress(bytes(1 << 20)) * 400)
    assert "line longer than" in cli("explain", file).err
    os.truncate(file, text.MAX_FILE_BYTES + 1)
    assert "larger than 4,096 MiB" in cli("explain", file).err
    file.write_text("HloModule m\n\nENTRY e {\n  p = " + "(" * 5000 + ")" * 5000 + " parameter(0)\n}\n")
    assert "more than 100 deep" in cli("explain", file).err
    monkeypatch.setattr("hloscope.dumps.containers.MAX_UNPACKED_BYTES", 1000)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(file, file.name)
    assert "unpacks to more than" in cli("explain", tmp_path / "a.zip").err


@pytest.mark.parametrize("name", [NAME, "tf2.13_fusion_fan_in", "tpu_padded_table"])
def test_a_corrupt_file_gives_the_right_figures_or_a_clear_error(copy_of, name):
    folder, chance = copy_of(name), random.Random(7)
    whole, refusals = hloscope.load(folder), 0
    for file in sorted(folder.glob("*optimizations*.txt")):
        data = file.read_bytes()
        for _ in range(40):
            at, size = chance.randrange(len(data)), chance.choice([1, 8, 200])
            lines = data.splitlines(keepends=True)
            del lines[chance.randrange(len(lines))]
            file.write_bytes(
                chance.choice(
                    [
                        data[:at] + bytes(size) + data[at + size :],
                        data[:at] + b"\xff" * size + data[at:],
                        b"".join(lines),
                    ]
                )
            )
            try:
                analysis = hloscope.load(folder)
            except hloscope.HloscopeError as error:
                refusals += 1
                assert str(folder) in str(error)
            else:
                assert (analysis.allocated_bytes, analysis.peak_bytes) == (whole.allocated_bytes, whole.peak_bytes)
        file.write_bytes(data)
    assert refusals > 30
