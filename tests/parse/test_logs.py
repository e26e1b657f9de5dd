import gzip
import html
import json
import subprocess
import sys
import textwrap
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import SAMPLES

import hloscope

RULE = "=" * 26
# Written for these tests, in the forms that XLA prints.
PEAK_BUFFERS = f"""\
RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9663676416 bytes.
BufferAssignment OOM Debugging.
BufferAssignment stats:
             parameter allocation:    2.00GiB
        maybe_live_out allocation:    2.00GiB
     preallocated temp allocation:    9.00GiB
                 total allocation:   13.00GiB
Peak buffers:
\tBuffer 1:
\t\tSize: 8.00GiB
\t\tOperator: op_name="jit(step)/jvp(while)/body/dynamic_update_slice" source_file="/app/rnn.py" source_line=41
\t\tXLA Label: fusion
\t\tShape: f32[128,4096,4096]
\t\t{RULE}

\tBuffer 2:
\t\tSize: 2.00GiB
\t\tEntry Parameter Subshape: f32[32768,16384]
\t\t{RULE}

\tBuffer 3:
\t\tSize: 2.00GiB
\t\tOperator: op_name="jit(step)/sub" source_file="/app/train.py" source_line=9
\t\tXLA Label: fusion
\t\tShape: f32[32768,16384]
\t\t{RULE}
"""
TPU_PADDING = f"""\
Ran out of memory in memory space hbm. Used 20.00G of 16.00G hbm. Exceeded hbm capacity by 4.00G.
Program hbm requirement 19.50G:
  Largest program allocations in hbm:

  1. Size: 16.00G
     Operator: op_name="jit(f)/mul" source_file="/app/geometry.py" source_line=12
     Shape: f32[4194304,3,3]{{2,1,0:T(8,128)}}
     Unpadded size: 144.00M
     {RULE}
"""
LOGS = {
    "peak buffers": (PEAK_BUFFERS, "program_too_large", 9 << 30),
    "tpu padding": (TPU_PADDING, "program_too_large", 20 << 30),
    "tpu": ((SAMPLES / "tpu_too_big.log").read_text(), "program_too_large", int(18.26 * 2**30)),
    "innocent": ((SAMPLES / "gpu_oom_innocent/jit.log").read_text(), "device_already_full", 64 << 20),
    "autotuning": ((SAMPLES / "gpu_oom_attention/jit.log").read_text(), "autotuning", int(1.02 * 2**30)),
    "fan-in": ((SAMPLES / "gpu_oom_fusion_fan_in/jit.log").read_text(), "program_too_large", 771755264),
    "tensor": (
        "OOM when allocating tensor with shape[65536,65536] and type half on /device:GPU:0",
        "single_tensor",
        8 << 30,
    ),
    "driver": ("Failed to load in-memory CUBIN: CUDA_ERROR_OUT_OF_MEMORY: out of memory", "outside_pool", None),
    "cudnn": ("Could not create cudnn handle: CUDNN_STATUS_ALLOC_FAILED", "outside_pool", None),
    "reserve": (
        "Attempting to reserve 6.00G at the bottom of memory. There are 9.00G free, 0B reserved, and 4.00G reservable.",
        "fragmentation",
        6 << 30,
    ),
    "holes": (
        "Allocator (GPU_0_bfc) ran out of memory trying to allocate 2.00GiB (rounded to 2147483648)\n"
        "BFCAllocator dump for GPU_0_bfc\nFree  at 7f0000 of size 1610612736 next 2\n"
        "Stats:\nLimit: 8589934592\nInUse: 4294967296\nMaxInUse: 8589934592\nLargestFreeBlock: 0",
        "fragmentation",
        2 << 30,
    ),
    "async": ("cuMemAllocAsync failed to allocate 4096 bytes: CUDA_ERROR_OUT_OF_MEMORY", "unknown", 4096),
    "ordinal": ("INTERNAL: Failed to allocate request for 1.00MiB (1048600B) on device ordinal 0", "unknown", 1048600),
}


def figures(text):
    return [
        (f.verdict, f.requested_bytes, f.module, [(b.bytes, b.shape, b.source) for b in f.buffers], f.is_cut)
        for f in hloscope.read_log(text).failures
    ]


@pytest.mark.parametrize("name", LOGS)
def test_each_form_gets_its_verdict(name):
    text, verdict, requested_bytes = LOGS[name]
    ((got_verdict, got_bytes, *_),) = figures(text)
    assert (got_verdict, got_bytes) == (verdict, requested_bytes and pytest.approx(requested_bytes, rel=1e-5))


def each_line(change):
    return lambda text: "\n".join(map(change, text.split("\n")))


# In the order in which they happen to a log.
PASTING = {
    "twice": lambda text: text + "\n" + text,
    "for each device": lambda text: text + "\n" + text.replace("GPU_0", "GPU_1"),
    "progress bar": lambda text: " 37%|███▋  | 37/100 [00:12<00:20, 3.1it/s]" + text,
    "glog": each_line(lambda line: f"E0102 03:04:05.678901  4242 runner.cc:77] {line}"),
    "rank": each_line(lambda line: f"[rank3]: {line}"),
    "mpi": each_line(lambda line: f"[1,0]<stderr>:{line}"),
    "ray": each_line(lambda line: f"\x1b[36m(Worker pid=99, ip=10.0.0.1)\x1b[0m {line}"),
    "pod": each_line(lambda line: f"[pod/train-0/main] {line}"),
    "colour": each_line(lambda line: f"\x1b[1;31m{line}\x1b[0m"),
    "spaces": lambda text: text.expandtabs(4),
    "repr": repr,
    "wrapped in mid-word": each_line(lambda line: "\n".join(line[at : at + 53] for at in range(0, len(line), 53))),
    "wrapped at spaces": each_line(lambda line: textwrap.fill(line, 70)),
    "lost newlines": lambda text: text.replace("\n", ""),
    "markdown": each_line(lambda line: f"> {line}"),
    "html": lambda text: "<pre><code>" + html.escape(text).replace("\n", "<br>\n") + "</code></pre>",
}


@pytest.mark.parametrize("change", PASTING)
def test_one_pasting_change_keeps_the_figures(change):
    for text, _, _ in LOGS.values():
        assert figures(PASTING[change](text)) == figures(text)


@settings(max_examples=250)
@given(st.sampled_from(sorted(LOGS)), st.sets(st.sampled_from(sorted(PASTING)), min_size=2, max_size=7))
def test_pasting_changes_together_keep_the_figures(name, changes):
    pasted = text = LOGS[name][0]
    for change, apply in PASTING.items():
        pasted = apply(pasted) if change in changes else pasted
    assert figures(pasted) == figures(text)


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-le"),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: b"\xff\x00\x9c" + text.encode().replace(b"\n", b"\xc3\n"),
        lambda text: gzip.compress(text.encode("utf-16")),
    ],
)
def test_encodings_read_the_same(encode):
    assert figures(encode(PEAK_BUFFERS)) == figures(PEAK_BUFFERS)


def test_a_cut_report_gives_only_whole_entries():
    whole = hloscope.read_log(PEAK_BUFFERS).failures[0].buffers
    for size in range(PEAK_BUFFERS.index("BufferAssignment"), len(PEAK_BUFFERS)):
        (failure,) = hloscope.read_log(PEAK_BUFFERS[:size]).failures
        assert failure.buffers == whole[: len(failure.buffers)]
    assert "cut in the middle of an entry" in repr(hloscope.read_log(PEAK_BUFFERS[:-50]))
    assert hloscope.read_log(PEAK_BUFFERS[PEAK_BUFFERS.index("XLA Label") :]).failures[0].buffers == whole[1:]


def test_causes_come_from_the_listed_buffers():
    found = [f for text in (PEAK_BUFFERS, TPU_PADDING) for f in hloscope.read_log(text).failures[0].findings]
    assert [(f.cause, f.sources[0].line) for f in found] == [
        ("loop_residuals", 41),
        ("missing_donation", 9),
        ("padding", 12),
    ]
    huge = PEAK_BUFFERS.replace("jvp(while)/body/dynamic_update_slice", "dot_general").replace("13.00GiB", "11.00GiB")
    assert [finding.cause for finding in hloscope.read_log(huge).failures[0].findings] == ["large_intermediate"]


def test_warnings_are_no_failures_and_silence_is_an_error(cli, tmp_path):
    (tmp_path / "log").write_text(
        "Some donated buffers were not usable: f32[8]\n"
        "Failed to determine best cudnn convolution algorithm for: conv\n"
        "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 99 bytes.\n"
        "convolution performance may be suboptimal."
    )
    data = json.loads(cli("oom", tmp_path / "log", "--json").out)
    assert (data["failures"], [w["kind"] for w in data["warnings"]]) == ([], ["unused_donation", "cudnn_search"])
    (tmp_path / "log").write_text("Autotuning failed for HLO: bad layout\nLimit: 5 epochs\n" + "_" * 100)
    assert (refused := cli("oom", tmp_path / "log")).status == 2 and "nothing about memory" in refused.err
    assert cli("oom", tmp_path / "gone").status == cli("oom", tmp_path).status == 2
    assert "hloscope oom" in cli("explain", SAMPLES / "tpu_too_big.log").err


def test_exception_and_standard_input():
    assert hloscope.read_log(RuntimeError(PEAK_BUFFERS)).failures[0].requested_bytes == 9 << 30
    done = subprocess.run(
        [sys.executable, "-m", "hloscope", "oom", "-"], input=TPU_PADDING.encode(), capture_output=True
    )
    assert done.returncode == 0 and b"geometry.py:12" in done.stdout


def test_dump_is_joined_to_the_module_that_failed(cli):
    def shown(name):
        return cli("oom", SAMPLES / name / "jit.log", "--dump", SAMPLES).flat

    assert "jit_attention (id 0) never finished" in shown("gpu_oom_attention")
    assert "[fusion_fan_in]" in shown("gpu_oom_fusion_fan_in")
    innocent = shown("gpu_oom_innocent")
    assert "jit_small_step, which the script keeps" in innocent and "missing_donation" not in innocent
    nameless = hloscope.read_log("Out of memory while trying to allocate 1.74GiB", dump=SAMPLES)
    assert nameless.failures[0].module == "jit_cond_residuals"


@pytest.mark.parametrize("shift", [-700, -300, -30, 0, 500_000])
def test_a_long_log_is_streamed(tmp_path, shift):
    filler = "step 1: loss 0.5\n" * 700_000
    (tmp_path / "log").write_text(filler[: (8 << 20) + shift] + PEAK_BUFFERS + filler)
    tracemalloc.start()
    got = figures(tmp_path / "log")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert got == figures(PEAK_BUFFERS) and peak_bytes < 16 << 20
