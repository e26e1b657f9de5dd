import io

import networkx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import EXPECTED, MIB, SAMPLES, having

import hloscope
from hloscope.memory.replay import release, replay
from hloscope.memory.timeline import build_timeline
from hloscope.parse.assignment import parse_assignment, parse_live_ranges

STEPS = 12
values = st.tuples(
    st.integers(0, 1), st.integers(0, 40), st.integers(0, 24), st.integers(0, STEPS), st.integers(0, STEPS)
)


@given(st.lists(values, min_size=1, max_size=14))
def test_timeline_equals_a_count_of_every_byte(drawn):
    drawn = [(heap, offset, size, min(a, b), max(a, b)) for heap, offset, size, a, b in drawn]
    text = "BufferAssignment:\nallocation 0: size 100, parameter 0, shape |u8[100]| at ShapeIndex {}:\n"
    text += " value: <0 p @0> (size=100,offset=0): u8[100]{0}\n"
    for number, heap in enumerate(sorted({value[0] for value in drawn}), 1):
        text += f"allocation {number}: size 64, preallocated-temp:\n"
        for at, (own, offset, size, _, _) in enumerate(drawn):
            text += f" value: <{at} v{at} @0> (size={size},offset={offset}): u8[{size}]{{0}}\n" * (own == heap)
    ranges = f"HloLiveRange (max {STEPS}):\n  InstructionSequence:\n" + "".join(f"    {t}:i{t}\n" for t in range(STEPS))
    ranges += "  BufferLiveRange:\n    p{}:0-3\n" + "".join(
        f"    v{at}{{}}:{v[3]}-{v[4]}\n" for at, v in enumerate(drawn)
    )
    timeline = build_timeline(parse_assignment(text), parse_live_ranges(ranges + "  Live ranges at 0 (peak):\n"), None)
    counted = [
        100
        + len(
            {(heap, byte) for heap, offset, size, a, b in drawn if a <= t <= b for byte in range(offset, offset + size)}
        )
        for t in range(STEPS + 1)
    ]
    assert timeline.live_bytes == counted
    assert timeline.peak_step == counted.index(max(counted))
    assert [sum(timeline.live_at(t).values()) for t in range(STEPS + 1)] == counted
    assert replay(timeline, [span for b in timeline.temporaries for span in release(timeline, b)]) == 100


@pytest.mark.parametrize("name", having("peak_bytes"))
def test_figures_agree_with_xprof_and_add_up(name):
    analysis = hloscope.load(SAMPLES / name)
    assert analysis.allocated_bytes == EXPECTED[name]["allocated_bytes"]
    # XProf leaves tuple tables and alignment out.
    assert analysis.peak_bytes == pytest.approx(EXPECTED[name]["peak_bytes"], abs=4096)
    assert sum(buffer.bytes for buffer in analysis.live_at_peak) == analysis.peak_bytes
    assert analysis.buffers.at_peak_bytes.sum() == analysis.timeline.live_bytes.max() == analysis.peak_bytes
    layers = analysis.timeline.filter(like="_bytes").drop(columns="live_bytes")
    assert layers.sum(axis=1).equals(analysis.timeline.live_bytes)
    assert [analysis.breakdown(by).bytes.sum() for by in ("source", "scope", "region")] == [analysis.peak_bytes] * 3


def test_phi_values_are_traced_to_the_branch_that_computes_them():
    analysis = hloscope.load(SAMPLES / "gpu_cond_residuals")
    phi = analysis.buffers.set_index("name").loc["cond.76{3}"]
    assert (phi.producer, phi.source) == ("wrapped_cosine.3", "/myapp/src/jax_cases.py:23")
    assert "true branch" in phi.region
    assert analysis.breakdown("region").bytes[0] >= 384 * MIB


@pytest.mark.parametrize(
    "name", ["gpu_cond_residuals", "jax0.4_scan_residuals", "tf_cond_residuals", "gpu_oom_attention"]
)
def test_graph_is_acyclic_and_survives_graphml(name):
    graph = hloscope.load(SAMPLES / name).graph
    assert networkx.is_directed_acyclic_graph(graph)
    data = io.BytesIO()
    networkx.write_graphml(graph, data)
    assert dict(networkx.parse_graphml(data.getvalue()).nodes(data=True)) == dict(graph.nodes(data=True))


def test_graph_leads_through_branches():
    graph = hloscope.load(SAMPLES / "gpu_cond_untaken_branch").graph
    path = networkx.shortest_path(graph, "x.5", "triton_softmax.2")
    assert "branch" in {graph.edges[edge]["kind"] for edge in zip(path, path[1:], strict=False)}
    assert networkx.has_path(graph, "triton_softmax.2", "cond.1.clone")
    node = graph.nodes["triton_softmax.2"]
    assert (node["bytes"], node["start"], node["end"], node["source"]) == (
        1024 * MIB,
        8,
        9,
        "/myapp/src/jax_cases.py:43",
    )
