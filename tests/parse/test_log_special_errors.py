"""Errors with remedies of their own, and wordings that no phrase knows. The texts were written for these tests."""

import pytest

import hloscope
from hloscope.model.errors import HloscopeError

MIB, GIB = 1 << 20, 1 << 30
ABORT = "it's unlikely to have enough device memory. Requires 90.50G, has 15.75G available."
FFT = "F cuda_fft.cc:439] failed to initialize batched cufft plan with customized allocator: "
OVER_LIMIT = "Allocating 8589934592 bytes exceeds the memory limit of 4294967296 bytes.\n"
COPY = "InternalError: Failed copying input tensor in order to run _EagerConst: Dst tensor is not initialized.\n"
BUFFER = "Error allocating device buffer: Attempting to allocate 64.00M. That was not possible. There are 8.00M free.\n"
WARNED = "Can't reduce memory use below 8.00GiB (8589934592 bytes) by rematerialization; only reduced to 9.00GiB\n"


def graph(outputs):
    sizes = {"Graph input": 1, "Graph output": outputs, "Aliased Input": 0, "Intermediate tensor": 0.25}
    return "".join(f"Post Compilation Analysis: {name} size: {size:f} GB\n" for name, size in sizes.items())


def allocator(size, in_use):
    return f"Allocator (GPU_0_bfc) ran out of memory trying to allocate {size}\nLimit: 16.00GiB\nInUse: {in_use}\n"


@pytest.mark.parametrize(
    ("text", "verdict", "requested_bytes", "advice"),
    [
        (ABORT, "program_too_large", 90.5 * GIB, "smaller batch"),
        (f"failed to allocate work area.\n{FFT}{OVER_LIMIT}", "program_too_large", 8 * GIB, "Transform fewer"),
        (f"{FFT}Out of memory while trying to allocate 2.00GiB.", "unknown", 2 * GIB, "Transform fewer"),
        (COPY, "unknown", None, "a batch at a time"),
        (allocator("20.00GiB", "1.00GiB") + COPY, "single_tensor", 20 * GIB, "a batch at a time"),
        (allocator("21474836480 Bytes", "1.00GiB") + COPY, "single_tensor", 20 * GIB, "a batch at a time"),
        (allocator("64.00MiB", "15.99GiB") + COPY, "device_already_full", 64 * MIB, "with .numpy()"),
        (graph(40) + BUFFER, "program_too_large", 64 * MIB, "Results take the most"),
        (BUFFER + graph(40), "program_too_large", 64 * MIB, "Results take the most"),
        (graph(40) + graph(0.5) + BUFFER, "device_already_full", 64 * MIB, "with .cpu()"),
    ],
)
def test_each_error_has_its_verdict_and_its_frameworks_remedy(text, verdict, requested_bytes, advice):
    (failure,) = hloscope.read_log(text).failures
    assert (failure.verdict, failure.requested_bytes) == (verdict, requested_bytes)
    assert advice in failure.remedy and "jax" not in failure.remedy.lower()


@pytest.mark.parametrize(
    ("line", "requested_bytes", "space"),
    [
        ("RuntimeError: the arena has insufficient memory: needs 3.50 GiB, 1.00 GiB left", 3.5 * GIB, "device"),
        ("E0101 plugin.cc:7] could not allocate a buffer of 1,048,576 bytes", MIB, "device"),
        ("MemoryError: Unable to allocate 2.00 TiB for an array with shape (8,)", 2048 * GIB, "host"),
        ("INTERNAL: peak memory of 20GB exceeds the 16GB of the chip", None, "device"),
    ],
)
def test_an_unknown_wording_is_quoted_and_gets_no_verdict(line, requested_bytes, space):
    (failure,) = hloscope.read_log(f"step 1\n{line}\nbye\n").failures
    assert (failure.verdict, failure.requested_bytes, failure.memory_space) == ("unknown", requested_bytes, space)
    assert line in failure.evidence


@pytest.mark.parametrize(
    "text",
    [
        "2025-01-01 10:00:00.1: W tensorflow/core/cpu_allocator_impl.cc:83] Allocation of 4 GB exceeds 10% of memory.",
        "RESOURCE_EXHAUSTED: Received message larger than max (8 MB vs. 4 MB), cannot allocate",
        "OSError: not enough disk space: failed to allocate 3 GB",
        "peak memory 3.2 GiB, allocated 2 GiB",
        "peak memory 3.2 GiB, which did not exceed 4 GiB",
        "step 12: peak memory 3.2 GiB, and the loss exceeds 3",
        "ValueError: the batch exceeds 512 rows",
        graph(40),
    ],
)
def test_other_talk_of_sizes_is_no_failure(text):
    with pytest.raises(HloscopeError, match="says nothing about memory"):
        hloscope.read_log(text)


def test_a_program_that_failed_is_not_said_to_run():
    assert "may still run" in hloscope.read_log(WARNED).warnings[0].summary
    for error in (BUFFER, "RuntimeError: insufficient memory for 9 GiB"):
        diagnosis = hloscope.read_log(WARNED + error)
        assert diagnosis.failures and "may still run" not in diagnosis.warnings[0].summary
