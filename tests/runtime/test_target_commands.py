"""`--target` on the command line, and the mark that a planned figure carries in every output."""

import json
import sys

import jax
import jax.numpy as jnp
import pytest
from samples import EXPECTED, SAMPLES

import hloscope

SCRIPT = """
import jax
print(jax.devices()[0].platform, jax.device_count())
jax.jit(lambda x: jax.numpy.tanh(x @ x.T).sum(0))(jax.numpy.ones((2048, 8)))
"""


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planned")
    with hloscope.target("h100"):
        hloscope.load(SAMPLES / "gpu_fusion_fan_in").save(folder)
    return folder


def test_explain_plans_what_the_real_card_allocated(cli):
    data = json.loads(cli("explain", SAMPLES / "gpu_fusion_fan_in", "--target", "h100", "--json").out)
    assert (data["target"], data["findings"][0]["cause"]) == ("h100", "fusion_fan_in")
    assert data["allocated_bytes"] == pytest.approx(EXPECTED["gpu_fusion_fan_in"]["allocated_bytes"], rel=0.05)


def test_every_output_says_that_the_figure_is_planned(cli, planned, tmp_path):
    analysis = hloscope.load(planned)
    bundle = hloscope.share(planned, tmp_path / "bundle.zip")
    outputs = [repr(analysis), analysis.report(), analysis.diagram().source, analysis.plot().get_suptitle()]
    outputs += [cli("diff", SAMPLES / "gpu_fusion_fan_in", planned).flat, cli("scan", planned).flat]
    outputs += [cli("fit", planned, "--budget", "4GiB").flat, repr(hloscope.load(bundle.path))]
    assert [text[:80] for text in outputs if "planned for h100" not in text.lower()] == []
    assert "autotuning" in repr(analysis) and "read from the dump" not in repr(analysis)


@pytest.mark.slow
def test_run_uses_the_cpu_and_explains_the_plan(cli, tmp_path):
    done = cli("run", "--target", "l4x2", "--json", "-o", tmp_path, "--", sys.executable, "-c", SCRIPT)
    data = json.loads(done.out)
    assert "cpu 2" in done.err
    assert (data["backend"], data["target"]) == ("gpu", "l4x2")
    assert hloscope.load(tmp_path / "run-001-planned").allocated_bytes == data["allocated_bytes"]


def test_an_unknown_target_is_refused_before_the_command_runs(cli, tmp_path):
    done = cli("run", "--target", "h1000", "-o", tmp_path, "--", "touch", tmp_path / "ran")
    assert done.status == 2 and "h100" in done.err
    assert not (tmp_path / "ran").exists()


def test_values_that_xla_computes_again_are_reported():
    def loss(ws, x):
        for w in ws:
            x = jax.nn.gelu(x @ w)
        return jnp.sum(x)

    def notes_at(rows):
        shapes = [jax.ShapeDtypeStruct((256, 256), "float32")] * 4, jax.ShapeDtypeStruct((rows, 256), "float32")
        with hloscope.target("l4"):
            return " ".join(hloscope.analyze(jax.grad(loss), *shapes).notes)

    assert "*.remat" in notes_at(1 << 22)
    assert "*.remat" not in notes_at(1 << 12)


@pytest.mark.slow
def test_a_dump_with_a_custom_call_is_planned_from_its_proto(tmp_path):
    """JAX 0.11 gives such a call empty tilings, which it cannot hand to the GPU's plugin."""
    from jaxlib import _hlo

    module = _hlo.hlo_module_from_text(
        "HloModule f\nENTRY main {\n  x = f32[1024]{0} parameter(0)\n  ROOT y = f32[1024]{0} custom-call(x), "
        'custom_call_target="xla_ffi_python_gpu_callback", operand_layout_constraints={f32[1024]{0}}, '
        "api_version=API_VERSION_TYPED_FFI, backend_config={index = 0 : ui64}\n}\n"
    )
    (tmp_path / "f.hlo.pb").write_bytes(module.as_serialized_hlo_module_proto())
    with hloscope.target("rtx-pro-6000"):
        assert hloscope.load(tmp_path).allocated_bytes == 2 * 4096
