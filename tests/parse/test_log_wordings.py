"""Each wording of a memory error, with the figures, the count and the advice that it must give.

The texts were written for these tests, in the forms that XLA prints.
"""

import json

import pytest

import hloscope

MIB, GIB = 1 << 20, 1 << 30
TOO_LARGE, FULL, SINGLE, UNKNOWN = "program_too_large", "device_already_full", "single_tensor", "unknown"
RAISED = "jax.errors.JaxRuntimeError: RESOURCE_EXHAUSTED: "


def request(size):
    return f"Out of memory while trying to allocate {size}.\n"


def plan(arguments, results, temporaries, total):
    return (
        f"parameter allocation: {arguments}\nmaybe_live_out allocation: {results}\n"
        f"preallocated temp allocation: {temporaries}\ntotal allocation: {total}\n"
    )


def tuning(size):
    return f"{RAISED}Autotuning failed for HLO: %f = f32[8] fusion(%p). Failed to profile configs: {request(size)}"


ONE_ALLOCATION = (
    "Allocation (size=21474836480) would exceed memory (size=17179869184) :: #allocation3 "
    "[shape = 'f32[320,4096,4096]{2,1,0:T(8,128)}', space=hbm, size = 0xffffffffffffffff, tag = 'output of f@{}']"
)
WINDOW = (
    "Allocation (size=268435456) would exceed memory (size=134217728) :: #allocation2 [shape = 'u8[268435456]{0}', "
    "space=vmem, scoped, tag = 'input window allocation for operator input 0. The window shape is f32[8192,4096]']"
)
SCOPED = (
    "Ran out of memory in memory space vmem while allocating on stack for %k = f32[8,128] custom-call(%p).\n"
    "Scoped allocation with size 18.00M and limit 16.00M exceeded scoped vmem limit by 2.00M."
)
GROWING = (
    "Allocator (GPU_0_bfc) ran out of memory trying to allocate 2.00GiB (rounded to 2147483648)\n"
    "Allocator memory summary: rounded request 2.00GiB, total free in pool 512.00MiB, largest free chunk usable by "
    "lower end 512.00MiB, unallocated bytes 10.00GiB, pool size 30.00GiB, pool limit 40.00GiB\n"
    f"Stats:\nLimit: 40.00GiB\nInUse: 29.50GiB\nMaxInUse: 29.50GiB\n{RAISED}{request('2.00GiB')}"
)
TPU_SUMMARY = (
    "Total hbm usage >= 20.50G:\n    reserved 512.00M\n    program 18.00G\n    arguments 2.00G\n\n"
    "Output size 2.00G; shares 2.00G with arguments.\n\nProgram hbm requirement 18.00G:\n"
    "    HLO temp 18.00G (11.1% utilization: Unpadded (2.00G) Padded (18.00G), 0.0% fragmentation (0B))\n"
)
ELIXIR = (
    "09:00:00.001 [info] XLA backend allocating 6000000000 bytes on device 0 for BFCAllocator.\n"
    f"09:00:07.002 [warning] {'*' * 100}\n"
    f"09:00:07.002 [error] Execution of replica 0 failed: RESOURCE_EXHAUSTED: {request('1048576 bytes')}"
)
# name: (text, verdict, requested bytes, memory space, words of the output)
WORDINGS = {
    "one allocation": (ONE_ALLOCATION, SINGLE, 20 * GIB, "device", "f32[320,4096,4096], alone exceeds the 16.0 GiB"),
    "window": (WINDOW, TOO_LARGE, 256 * MIB, "vmem", "window, f32[8192,4096], alone"),
    "scoped": (SCOPED, TOO_LARGE, 18 * MIB, "vmem", "xla_tpu_scoped_vmem_limit_kib=184"),
    "smem": ("Ran out of memory in memory space smem. Used 2.00M of 1.00M smem.", TOO_LARGE, 2 * MIB, "vmem", "scalar"),
    "shared memory": (
        "Shared memory size limit exceeded: requested 262144, available: 101376\n",
        *(TOO_LARGE, 262144, "vmem", "99 KiB of shared memory"),
    ),
    "sparse core": (
        "TPU TensorCore Hbm usage: 8.00G, SparseCore Hbm usage 30.00G, exceeding available bytes: 31.25G",
        *(TOO_LARGE, 38 * GIB, "device", "embedding tables"),
    ),
    "sparse core scratch": (
        "current allocation offset upper bound (140000 words) exceeds the legitimate user allocatable offset upper "
        "bound (131071 words) in memory space 201 when allocating 20000 words.",
        *(TOO_LARGE, 560000, "vmem", "SparseCore scratch"),
    ),
    "tpu summary": (TPU_SUMMARY, TOO_LARGE, 18 * GIB, "device", "take 18.0 GiB for 2,048 MiB of data"),
    "tpu fragments": (
        "Attempting to allocate 2.00G. That was not possible. There are 3.00G free. The largest contiguous region of "
        "free memory is 1.00G due to fragmentation.",
        *("fragmentation", 2 * GIB, "device", "largest piece is 1,024 MiB"),
    ),
    "tpu host": (
        "Ran out of memory in memory space host. Used 70.00G of 64.00G host.",
        *(TOO_LARGE, 70 * GIB, "host", "Offload less"),
    ),
    "pinned pool": (
        "Out of host memory while trying to allocate 9000000000 bytes with allocator xla_gpu_host_bfc on device 0.",
        *(UNKNOWN, 9 * 10**9, "host", "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"),
    ),
    "pinned headline": (
        "Allocator (xla_gpu_host_bfc) ran out of memory trying to allocate 1.00GiB (rounded to 1073741824)",
        *(UNKNOWN, GIB, "host", "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"),
    ),
    "staging": (
        "Failed to allocate a 1073741824-byte pinned host staging buffer for a host-to-device transfer.",
        *(UNKNOWN, GIB, "host", "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"),
    ),
    "cpu": ("Out of memory allocating 34359738368 bytes.", UNKNOWN, 32 * GIB, "host", "more RAM"),
    "tensorflow on the cpu": (
        "OOM when allocating tensor with shape[65536,65536] and type float on /device:CPU:0 by allocator mklcpu",
        *(SINGLE, 16 * GIB, "host", "more RAM"),
    ),
    "no size": ("ResourceExhaustedError: failed to allocate memory [Op:Mul]", UNKNOWN, None, "device", "hloscope run"),
    "unified": (
        "failed to alloc 8000000000 bytes unified memory; result: CUDA_ERROR_OUT_OF_MEMORY\n"
        "failed to alloc 7200000000 bytes unified memory; result: CUDA_ERROR_OUT_OF_MEMORY\n" + request("4096 bytes"),
        *(FULL, 4096, "device", "more RAM"),
    ),
    "no room to start": (
        "failed call to cuDevicePrimaryCtxRetain: CUDA_ERROR_OUT_OF_MEMORY: out of memory",
        *(FULL, None, "device", "nvidia-smi"),
    ),
    "cudnn": (
        "Could not create cudnn handle: CUDNN_STATUS_INTERNAL_ERROR\n"
        "Memory usage: 4194304 bytes free, 4294967296 bytes total.",
        *("outside_pool", None, "device", "4.0 MiB free"),
    ),
    "growing pool": (GROWING, FULL, 2 * GIB, "device", "could not grow towards its limit of 40.0 GiB"),
    "elixir": (ELIXIR, FULL, MIB, "device", "Nx.backend_transfer"),
    "bar, no headline": (f"{'*' * 7}{'_' * 93}\n{request('3.00GiB')}", TOO_LARGE, 3 * GIB, "device", "93% of the pool"),
    "victim": (request("1.00MiB") + plan("1.00MiB", "1.00MiB", "0B", "2.00MiB"), FULL, MIB, "device", "only 2.0 MiB"),
    "absurd": (request("7.00TiB"), TOO_LARGE, 7 << 40, "device", "size itself is the finding"),
}


def shown(text):
    return " ".join(repr(hloscope.read_log(text)).split())


@pytest.mark.parametrize("name", WORDINGS)
def test_each_wording_is_read(name):
    text, verdict, requested_bytes, space, words = WORDINGS[name]
    (failure,) = hloscope.read_log(text).failures
    assert (failure.verdict, failure.requested_bytes, failure.memory_space) == (verdict, requested_bytes, space)
    assert words in shown(text)
    assert space == "device" or "card" not in failure.remedy


def test_one_allocation_shows_only_its_own_padding():
    padded = ONE_ALLOCATION.replace("320,4096,4096", "5242880,3,3")
    found = [hloscope.read_log(text).failures[0].findings for text in (ONE_ALLOCATION, padded)]
    assert [[finding.cause for finding in findings] for findings in found] == [[], ["padding"]]


def test_json_has_the_memory_space(cli, tmp_path):
    (tmp_path / "log").write_text(f"{SCOPED}\n{ONE_ALLOCATION}")
    failures = json.loads(cli("oom", tmp_path / "log", "--json").out)["failures"]
    assert [failure["memory_space"] for failure in failures] == ["vmem", "device"]


@pytest.mark.parametrize(
    ("parts", "wanted", "unwanted"),
    [
        (("8.00GiB", "9.00GiB", "4.0KiB", "17.00GiB"), "donate", "Temporaries"),
        (("8.00GiB", "9.00GiB", "4.0KiB", "9.00GiB"), "Results take the most", "donate"),
        (("15.00GiB", "4B", "2.00GiB", "17.00GiB"), "Arguments take the most", "donate"),
        (("1.00GiB", "1.00GiB", "15.00GiB", "17.00GiB"), "Temporaries take the most", "donate"),
    ],
)
def test_the_split_is_shown_and_chooses_the_advice(parts, wanted, unwanted):
    (failure,) = hloscope.read_log(request("1.00GiB") + plan(*parts)).failures
    assert wanted in failure.remedy and unwanted not in failure.remedy
    assert "arguments" in failure.evidence and "temporaries" in failure.evidence


@pytest.mark.parametrize(
    ("clue", "setting"),
    [
        ("** (RuntimeError) ", "memory_fraction"),
        ("ERROR: LoadError: ", "XLA_REACTANT_GPU_MEM_FRACTION"),
        ('File "/app/run_alphafold.py", line 9, in main\n', "TF_FORCE_UNIFIED_MEMORY"),
    ],
)
def test_people_with_no_script_of_their_own_get_flags(clue, setting):
    remedy = hloscope.read_log(clue + request("90.00GiB")).failures[0].remedy
    assert setting in remedy and "--xla_dump_to" in remedy and "hloscope run" not in remedy


@pytest.mark.parametrize(("size", "words"), [(99, "will not help"), (100, "A smaller program may fit")])
def test_a_large_program_in_a_full_pool_may_still_be_shrunk(size, words):
    assert words in shown(request(f"{size} bytes") + "Limit: 1000\nInUse: 990\nMaxInUse: 990\n")


def test_a_later_warning_overturns_a_full_pool():
    """No rule for cuts can cover this: without its last line, the text is a whole report of a full pool."""
    statistics = "Limit: 40.00GiB\nInUse: 38.00GiB\nMaxInUse: 38.00GiB\n"
    warning = "The byte size of input/output arguments ({}) exceeds the base limit (36000000000)."
    texts = [statistics, statistics + warning.format(38 * GIB), statistics + warning.format(36 * GIB)]
    assert [hloscope.read_log(text).failures[0].verdict for text in texts] == [FULL, TOO_LARGE, FULL]


def test_an_open_verdict_states_what_the_log_gives():
    text = "Limit: 8589934592\nInUse: 4294967296\nMaxInUse: 4294967296\n"
    assert "may take 8,192 MiB, and live arrays hold 4,096 MiB" in shown(text)


CUDNN = "Failed to determine best cudnn convolution algorithm: Resource exhausted: " + request("99 bytes")
SURVIVED = CUDNN + "\nConvolution performance may be suboptimal.\n"
CONFIGS = (
    f"Could not get config for HLO: %f\nEXECUTION FAILED: {request('1.00GiB')}EXECUTION FAILED: {request('2.00GiB')}"
)
COUNTS = {
    "three runs": (
        tuning("3.00GiB") + RAISED + request("5.00GiB") + tuning("1.00GiB"),
        ["autotuning", UNKNOWN, "autotuning"],
    ),
    "one run, many trials": (CONFIGS + tuning("2.00GiB") + tuning("2.00GiB"), ["autotuning"]),
    "another error while tuning": (f"Autotuning failed for HLO: bad layout\n{RAISED}{request('5.00GiB')}", [UNKNOWN]),
    "a shortened echo": (f"{SCOPED}\nFAILED test_kernel - {SCOPED[:70]}...", [TOO_LARGE]),
    "two spaces": (SCOPED[:70] + "\n" + ONE_ALLOCATION, [TOO_LARGE, SINGLE]),
    "survived": (SURVIVED, []),
    "survived, then failed": (SURVIVED + request("5.00GiB"), [UNKNOWN]),
    "not survived": (RAISED + CUDNN, ["autotuning"]),
    "two reports with no headline": (
        f"Limit: 1000\nInUse: 990\nMaxInUse: 990\n{RAISED}{request('20 bytes')}"
        f"Limit: 1000\nInUse: 100\nMaxInUse: 990\n{RAISED}{request('950 bytes')}",
        [FULL, TOO_LARGE],
    ),
}


@pytest.mark.parametrize("name", COUNTS)
def test_failures_are_counted_by_run(name):
    text, verdicts = COUNTS[name]
    assert [failure.verdict for failure in hloscope.read_log(text).failures] == verdicts


@pytest.mark.parametrize(
    "text",
    [
        "Total hbm usage >= 260.14M:\nProgram vmem requirement 141.0K:\nProgram hbm requirement 70.0K:",
        TPU_SUMMARY + "XLA::TPU program HBM usage: 20.50G / 31.25G",
        "XLA backend allocating 6000000000 bytes on device 0 for BFCAllocator.\n" + "*" * 100,
    ],
)
def test_a_healthy_run_has_no_failure(text):
    with pytest.raises(hloscope.HloscopeError, match="nothing about memory"):
        hloscope.read_log(text)
