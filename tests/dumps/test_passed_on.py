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
import subprocess
import sys
import tarfile
import textwrap
import threading
import tracemalloc
import zipfile

import fsspec
import pytest
import zstandard
from samples import MIB, SAMPLES, file_of

import hloscope
from hloscope.dumps import containers, text
from hloscope.dumps.files import DumpFile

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
    "second extension": lambda name, data: (f"{name}.txt", data),
    "indented": lambda name, data: (name, textwrap.indent(data.decode(), "    ").encode()),
    "quoted": lambda name, data: (name, b"> " + data.replace(b"\n", b"\n> ")),
    "fenced": lambda name, data: (f"{len(data)}.txt", b"It fails:\n\n```hlo\n" + data + b"```\nWhy?\n"),
    "under a prompt": lambda name, data: (f"{len(data)}.txt", b"$ cat module.txt\n" + data),
    "coloured": lambda name, data: (name, data.replace(b"f32", b"\x1b[01;31m\x1b[Kf32\x1b[m")),
    "no-break spaces": lambda name, data: (name, data.replace(b"\n ", "\n\xa0".encode())),
    "zstd in two frames": lambda name, data: (name, zstandard.compress(data[:700]) + zstandard.compress(data[700:])),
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


def test_trailing_spaces_go_from_a_file_with_a_very_long_first_line():
    plain = "HloModule m, " + "x" * 2 * MIB + "\n\nENTRY e {\n}\n"
    assert text.read_text(DumpFile("padded", data=plain.replace("\n", " \n").encode())) == plain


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


def test_a_zip_with_backslashes(tmp_path, clean):
    with zipfile.ZipFile(tmp_path / "dump.zip", "w") as archive:
        archive.writestr("dump\\", "")
        for file in (SAMPLES / NAME).iterdir():
            archive.writestr(f"dump\\{file.name}", file.read_bytes())
    assert figures(tmp_path / "dump.zip") == clean


def test_archives_nest_two_deep_and_no_deeper(cli, tmp_path, clean):
    inner = SAMPLES / NAME
    for level, kind in enumerate(["zip", "tar", "gztar"], 1):
        shutil.make_archive(tmp_path / str(level) / "dump", kind, inner)
        inner = tmp_path / str(level)
    assert figures(tmp_path / "2") == figures(tmp_path / "2/dump.tar") == clean
    assert "nested more than 2 deep" in cli("explain", tmp_path / "3/dump.tar.gz").err
    assert "nested more than 2 deep" in cli("scan", tmp_path / "3").err


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("module_0000.f.before_optimizations.hlo.pbtxt", b"hlo_module {", "--xla_dump_hlo_as_text"),
        ("module_0000.f.before_optimizations.html", b"<html>", "--xla_dump_hlo_as_text"),
        ("module_0000.f.0003.simplify.after_cse.before_dce.txt", b"HloModule f", "single passes"),
        ("jax_ir0_jit_f_compile.mlir", b"module @jit_f {", "StableHLO"),
        ("lowered.txt", b"#loc = loc(unknown)\nmodule @jit_f attributes {} {", "StableHLO"),
    ],
)
def test_what_is_there_instead_is_named(cli, tmp_path, name, content, cause):
    (folder := tmp_path / "dump").mkdir()
    (folder / name).write_bytes(content)
    for path in (folder, folder / name, shutil.make_archive(tmp_path / "packed", "zip", folder)):
        assert (result := cli("explain", path)).status == 2 and cause in result.err


def test_two_fenced_modules_are_not_read_as_one(cli, tmp_path):
    hlo = file_of(SAMPLES / NAME, "before_optimizations.txt").read_text()
    (tmp_path / "issue.md").write_text(f"```\n{hlo}```\nand after:\n```\n{hlo}```\n")
    assert "more than one fenced" in cli("explain", tmp_path / "issue.md").err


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


@pytest.fixture
def served(tmp_path):
    """The address of `tmp_path`, and a dictionary of endings that are answered with an error status."""
    failing = {}

    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            status = next((status for ending, status in failing.items() if self.path.endswith(ending)), None)
            return self.send_error(status) if status else super().send_head()

        def log_message(self, *_):
            pass

    shutil.make_archive(tmp_path / "packed", "zip", shutil.copytree(SAMPLES / NAME, tmp_path / "runs/a dump"))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", failing
        server.shutdown()


def test_loopback_server(cli, served, clean):
    url, one = served[0], file_of(SAMPLES / NAME, "live-range.txt").name
    for path in ("packed.zip", "packed.zip?signature=1", "runs", "runs/a%20dump/", f"runs/a%20dump/{one}"):
        assert figures(f"{url}/{path}") == clean
    assert (gone := cli("explain", f"{url}/gone.zip")).status == 2 and "HTTP 404" in gone.err


@pytest.mark.parametrize("status", [403, 503])
@pytest.mark.parametrize(
    ("path", "ending"), [("packed.zip", ".zip"), ("runs", "runs/"), ("runs", "dump/"), ("runs", "live-range.txt")]
)
def test_an_http_error_is_named_wherever_it_strikes(cli, served, path, ending, status):
    url, failing = served
    failing[ending] = status
    assert (result := cli("explain", f"{url}/{path}")).status == 2 and f"HTTP {status}" in result.err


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


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress, zstandard.compress])
def test_a_file_past_the_limit_is_refused_without_being_held(tmp_path, monkeypatch, compress):
    monkeypatch.setattr(text, "MAX_FILE_BYTES", 48 * MIB)
    monkeypatch.setattr(text, "_UNCHECKED_BYTES", MIB)
    monkeypatch.setattr(text, "_BLOCK_BYTES", MIB)
    (file := tmp_path / "packed").write_bytes(compress(b"\n" * MIB) * 49)
    tracemalloc.start()
    try:
        with pytest.raises(hloscope.HloscopeError, match="decompresses to more than 48"):
            text.read_text(DumpFile(str(file)))
        assert tracemalloc.get_traced_memory()[1] < 24 * MIB
    finally:
        tracemalloc.stop()
    file.write_bytes(compress(b"a" * MIB) * 3)
    assert text.read_text(DumpFile(str(file))) == "a" * 3 * MIB


def test_a_renamed_member_past_the_limit_is_passed_over_or_named(cli, copy_of, tmp_path, monkeypatch):
    monkeypatch.setattr(containers, "MAX_FILE_BYTES", MIB)
    monkeypatch.setattr("hloscope.dumps.find.MAX_FILE_BYTES", MIB)
    (copy_of(NAME) / "weights").write_bytes(bytes(MIB + 1))
    assert cli("explain", shutil.make_archive(tmp_path / "a", "zip", tmp_path / NAME)).status == 0
    alone = shutil.make_archive(tmp_path / "b", "zip", tmp_path / NAME, "weights")
    assert "weights, which is larger than" in cli("explain", alone).err


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_inner_archives_share_one_limit_and_are_refused_unopened(cli, tmp_path, monkeypatch, kind):
    for host in "abc":
        shutil.make_archive(tmp_path / "hosts" / host, kind, SAMPLES / NAME)
    outer = shutil.make_archive(tmp_path / "all", "zip", tmp_path / "hosts")
    one_bytes = sum(file.stat().st_size for file in (SAMPLES / NAME).iterdir())
    monkeypatch.setattr(containers, "MAX_UNPACKED_BYTES", 2 * one_bytes)
    assert cli("explain", tmp_path / "hosts").status == 0
    copied, copy_into = [], containers.copy_into
    monkeypatch.setattr(containers, "copy_into", lambda *given: copied.append(given[1]) or copy_into(*given))
    assert "unpacks to more than" in cli("explain", outer).err
    assert len(copied) == 3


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


def test_no_room_for_a_temporary_copy_is_told_from_a_damaged_archive(tmp_path):
    archive = shutil.make_archive(tmp_path / "dump", "zip", SAMPLES / NAME)
    limited = "import resource as r, hloscope.cli.main as m; r.setrlimit(r.RLIMIT_FSIZE, (999, 999)); m.entry()"
    done = subprocess.run([sys.executable, "-B", "-c", limited, "explain", archive], capture_output=True, text=True)
    assert done.returncode == 2 and "set TMPDIR" in done.stderr
