"""Protos and profiles give the figures of the text that XLA dumps beside them, and bad ones a clear error."""

import gzip
import lzma
import os
import random
import shutil
import subprocess
import sys

import pytest
from samples import SAMPLES, file_of

import hloscope
from hloscope.analysis.opening.paths import explain_path
from hloscope.dumps import protos
from hloscope.model.errors import HloscopeError
from hloscope.parse.hlo import parse_module
from hloscope.parse.protos.module import proto_as_text
from hloscope.parse.protos.schema import decode

FOLDER = SAMPLES / "tf_cond_residuals"
PROTO = file_of(FOLDER, ".hlo.pb").read_bytes()
NAME = "module_0007.f.cpu_after_optimizations.hlo.pb"
PROGRAM = """
import sys, jax, jax.numpy as jnp
def loss(w, x, use):
    for _ in range(3):
        x = jax.lax.cond(use, lambda h: jnp.sin(jnp.sin(h @ w) @ w), lambda h: h * w[0], x)
    x, _ = jax.lax.scan(lambda h, _: (jnp.pad(h[:, 1:], ((0, 0), (1, 0))) * 0.9, None), x, length=5)
    return (x**2).mean()
mesh = jax.sharding.Mesh(jax.devices(), "rows")
x = jax.device_put(jnp.ones((8192, 64)), jax.NamedSharding(mesh, jax.P("rows")))
with jax.profiler.trace(sys.argv[1]):
    jax.jit(jax.grad(loss))(jnp.ones((64, 64)), x, True).block_until_ready()
"""


def figures(path):
    found = explain_path(path)
    findings = [(finding.cause, finding.bytes, finding.sources) for finding in found.findings]
    return found.allocated_bytes, found.peak_bytes, findings, found.dump.optimised.partitions


def written(folder, name, data):
    (folder / name).write_bytes(data)
    return folder / name


def changed(edit):
    proto = decode("Hlo", PROTO)
    module = decode("Module", proto.module)
    edit(module)
    proto.module = module.SerializeToString()
    return proto.SerializeToString()


def with_last_instruction(edit):
    def in_module(module):
        computation = decode("Computation", module.computations[-1])
        instruction = decode("Instruction", computation.instructions[-1])
        edit(instruction)
        computation.instructions[-1] = instruction.SerializeToString()
        module.computations[-1] = computation.SerializeToString()

    return changed(in_module)


@pytest.fixture(scope="module")
def of_text(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    for file in FOLDER.glob("*after_optimizations*.txt"):
        shutil.copy(file, folder)
    return figures(folder)


@pytest.mark.parametrize(
    ("name", "pack"),
    [(NAME, bytes), (f"{NAME}.gz", gzip.compress), (f"{NAME}.xz", lzma.compress), ("step.hlo.pb", bytes)],
)
def test_a_proto_gives_the_figures_of_its_text(tmp_path, of_text, name, pack):
    (folder := tmp_path / "dump").mkdir()
    file = written(folder, name, pack(PROTO))
    for path in (file, folder, shutil.make_archive(tmp_path / "packed", "zip", folder)):
        assert figures(path) == of_text
    assert hloscope.scan(folder, workers=1)["allocated_bytes"].tolist() == [of_text[0]]


def test_a_proto_under_any_name_is_known_by_its_content(tmp_path, of_text):
    assert figures(written(tmp_path, "attachment.bin", PROTO)) == of_text


def test_text_comes_before_the_proto_beside_it():
    assert explain_path(FOLDER).dump.path.endswith(".txt") and len(hloscope.scan(FOLDER, workers=1)) == 1


def test_without_a_schedule_the_order_comes_from_the_heap_trace(tmp_path, of_text):
    file = written(tmp_path, NAME, changed(lambda module: module.ClearField("schedule")))
    assert figures(file)[:2] == (of_text[0], pytest.approx(of_text[1], rel=1e-4))
    assert "estimated from the order in the heap's trace" in explain_path(file).dump.notes[0]


def test_scan_lists_a_module_with_only_optimised_hlo(cli, tmp_path):
    written(tmp_path, NAME, decode("Hlo", PROTO).module)
    result = cli("scan", tmp_path, "--budget", "1KiB")
    assert result.status == 0 and "1 distinct, 0 failed" in result.out and "unknown (only HLO)" in result.out
    assert "1 could not be checked" in result.err


def test_reading_a_proto_imports_no_framework(tmp_path):
    code = "import sys, hloscope; hloscope.load(sys.argv[1]); assert not {'jax', 'tensorflow'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code, written(tmp_path, NAME, PROTO)], check=True)


def test_text_in_a_proto_stays_text():
    text = 'a"}, b\n}\nENTRY é\\'

    def edit(instruction):
        instruction.metadata.op_name = instruction.config = text.encode()

    module = parse_module(proto_as_text(with_last_instruction(edit)).hlo)
    assert text in [instruction.op_name for instruction in module.entry.instructions.values()]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "it is empty"),
        (PROTO[:5000], "cut short after 5,000"),
        (PROTO[:-100], "does not decode"),
        (gzip.compress(PROTO)[:-100], "cannot be read"),
        (gzip.compress(bytes(1 << 20)), "does not start as"),
        (b"\n\xff\xff\xff\xff\x7f\n", "the limit of any proto"),
        (changed(lambda module: module.computations.pop(0)), "refers to another that it lacks"),
        (with_last_instruction(lambda each: setattr(each, "name", "a\n}")), "where a name is due"),
        (with_last_instruction(lambda each: setattr(each, "shape", b"\x10\x63")), "element type 99"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_proto_gets_its_cause(cli, tmp_path, data, cause):
    result = cli("explain", written(tmp_path, NAME, data))
    assert result.status == 2 and cause in result.err and NAME in result.err


def test_a_compressed_proto_is_held_to_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(protos, "MAX_PROTO_BYTES", 2 * len(PROTO))
    with pytest.raises(HloscopeError, match="the limit"):
        explain_path(written(tmp_path, f"{NAME}.gz", gzip.compress(PROTO * 3)))


@pytest.mark.slow
def test_changed_bytes_give_a_result_or_our_own_error(tmp_path):
    draw, refused = random.Random(0), 0
    for trial in range(30):
        data = bytearray(PROTO)
        data[draw.randrange(len(data))] = draw.randrange(256)
        try:
            explain_path(written(tmp_path, f"module_{trial:04}.f.cpu_after_optimizations.hlo.pb", data))
        except HloscopeError:
            refused += 1
    assert refused


@pytest.mark.parametrize(
    ("data", "cause"), [(b"\n\3\x12\1a", "a profile with no module"), (b"\n\x20\x12", "cut short")]
)
def test_a_profile_without_modules_says_why(cli, tmp_path, data, cause):
    written(tmp_path, "host.xplane.pb", data)
    assert (result := cli("explain", tmp_path)).status == 2 and cause in result.err


def test_a_whole_dump_comes_before_an_empty_profile_and_a_lone_proto(tmp_path):
    (folder := tmp_path / "a").mkdir()
    written(tmp_path, "host.xplane.pb", b"\n\3\x12\1a")
    written(folder, NAME, PROTO)
    shutil.copytree(FOLDER, tmp_path / "z")
    assert explain_path(tmp_path).dump.unoptimised


@pytest.mark.slow
def test_a_sharded_jax_step_is_the_same_from_text_protos_and_a_profile(tmp_path):
    text, only_protos, profile = tmp_path / "text", tmp_path / "protos", tmp_path / "profile"
    flags = f"--xla_dump_to={text} --xla_dump_hlo_as_text --xla_dump_hlo_as_proto"
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "XLA_FLAGS": flags}
    subprocess.run(
        [sys.executable, written(tmp_path, "step.py", PROGRAM.encode()), profile], env=environment, check=True
    )
    only_protos.mkdir()
    for file in text.glob("*.hlo.pb"):
        shutil.move(file, only_protos)
    assert figures(only_protos) == figures(text) and figures(text)[2][0][0] == "cond_residuals"
    for file in text.glob("*before_optimizations.txt"):
        file.unlink()
    assert figures(profile) == figures(text) and figures(text)[3] == 2
