"""A log on each side of every threshold by which logs are read and judged."""

import pytest

import hloscope
from hloscope.parse.logs.reading import parse_log

GIB = 1 << 30
TOO_LARGE, FULL, FRAGMENTED, UNKNOWN = "program_too_large", "device_already_full", "fragmentation", "unknown"
AUTOTUNING = "Autotuning failed for HLO"


def request(size):
    return f"Out of memory while trying to allocate {size} bytes"


def tensor(size):
    return f"OOM when allocating tensor with shape[{size}] and type int8 on GPU:0\n"


def pool(limit, in_use):
    return f"\nLimit: {limit}\nInUse: {in_use}\nMaxInUse: {limit}\n"


def plan(size):
    return f"\ntotal allocation: {size}B\n"


def tpu(size, free):
    return f"Attempting to allocate {size}B. That was not possible. There are {free}B free."


def refused(size):
    return f"failed to allocate {size}B ({size} bytes) from device: CUDA_ERROR_OUT_OF_MEMORY\n"


def announced(size):
    return f"XLA backend allocating {size} bytes on device 0 for BFCAllocator.\n"


def warned(size):
    return f"Can't reduce memory use below 1B by rematerialization; only reduced to {size}B\n"


def bar(*gaps, size=1024):
    """The allocator's report, with free stretches of so many percent."""
    drawn = "*".join("_" * gap for gap in gaps).ljust(100, "*")
    return f"Allocator (GPU_0_bfc) ran out of memory trying to allocate {size}B\n{drawn}\n"


def failures(text):
    return parse_log([text])[0]


VERDICTS = {
    "tensor of half the pool": (tensor(500) + pool(1000, 900), "single_tensor", tensor(499) + pool(1000, 900), FULL),
    "tensor of 1 GiB": (tensor(GIB), "single_tensor", tensor(GIB - 1), UNKNOWN),
    "more than the pool": (
        request(9) + plan(1001) + pool(1000, 0),
        TOO_LARGE,
        request(9) + plan(1000) + pool(1000, 0),
        FRAGMENTED,
    ),
    "enough is free": (request(100) + pool(1000, 900), FRAGMENTED, request(101) + pool(1000, 900), FULL),
    "more than is in use": (request(601) + pool(1000, 600), TOO_LARGE, request(600) + pool(1000, 600), FULL),
    "enough is free on a TPU": (tpu(100, 100), FRAGMENTED, tpu(101, 100), FULL),
    "small on a TPU": (tpu(GIB - 1, 0), FULL, tpu(GIB, 0), UNKNOWN),
    "fills a small TPU": (tpu(16 * GIB, 0), TOO_LARGE, tpu(16 * GIB - 1, 0), UNKNOWN),
    "far above what is free": (tpu(20 * GIB, 5 * GIB), TOO_LARGE, tpu(20 * GIB - 1, 5 * GIB), UNKNOWN),
    "a part of the warned size": (warned(1000) + request(50), TOO_LARGE, warned(1000) + request(49), UNKNOWN),
    "above the warned size": (warned(1000) + request(1500), TOO_LARGE, warned(1000) + request(1501), UNKNOWN),
    "half the bar is free": (bar(50), TOO_LARGE, bar(49), UNKNOWN),
    "full bar": (bar(10), FULL, bar(11), UNKNOWN),
    "full bar, small plan": (bar(1) + plan(GIB), FULL, bar(1) + plan(GIB + 1), UNKNOWN),
    "full bar, plan near the request": (
        bar(1, size=GIB) + plan(2 * GIB),
        FULL,
        bar(1, size=GIB) + plan(2 * GIB + 1),
        UNKNOWN,
    ),
    "much of the bar is free": (bar(9, 8, 8), FRAGMENTED, bar(8, 8, 8), UNKNOWN),
    "no piece of the bar is wide": (bar(20, 20, 10), FRAGMENTED, bar(20, 20, 9), UNKNOWN),
    "beyond most devices": (request(80 * GIB + 1), TOO_LARGE, request(80 * GIB), UNKNOWN),
    "full bar, no plan": (bar(1, size=GIB - 1), FULL, bar(1, size=GIB), UNKNOWN),
    "beyond any device": (refused(300 * GIB + 1), TOO_LARGE, refused(300 * GIB), FULL),
    "tiny plan": (request(9) + plan(GIB // 2), FULL, request(9) + plan(GIB // 2 + 1), UNKNOWN),
    "nearly full": (request(9) + pool(1000, 950), FULL, request(9) + pool(1000, 949), FRAGMENTED),
    "full, no request": (pool(1000, 900), FULL, pool(1000, 899), UNKNOWN),
    "half the announced pool": (announced(1000) + request(501), TOO_LARGE, announced(1000) + request(500), UNKNOWN),
    "small after a refusal": (refused(9 * GIB) + request(GIB - 1), FULL, refused(9 * GIB) + request(GIB), UNKNOWN),
    "large plan": (request(9) + plan(4 * GIB), TOO_LARGE, request(9) + plan(4 * GIB - 1), UNKNOWN),
}


@pytest.mark.parametrize("name", VERDICTS)
def test_the_verdict_turns_at_the_threshold(name):
    inside, verdict, outside, other = VERDICTS[name]
    assert [hloscope.read_log(text).failures[0].verdict for text in (inside, outside)] == [verdict, other]


def apart(first, second, distance):
    """The second starts `distance` characters after the first does, whitespace aside."""
    return first + ";" * (distance - len("".join(first.split()))) + second


@pytest.mark.parametrize(
    ("first", "second", "limit", "are_joined"),
    [
        (request(9), "Free memory/Total memory: 1/8;", 3000, lambda found: "card" in found[0].sizes),
        (AUTOTUNING, request(9), 300_000, lambda found: "autotuning" in found[0].marks),
        (request(9), AUTOTUNING, 600, lambda found: "autotuning" in found[0].marks),
        (request(9), "executable_name='jit_f'", 600, lambda found: found[0].module == "jit_f"),
        ("Error loading program 'jit_f'", tpu(9, 1), 400, lambda found: found[0].module == "jit_f"),
        ("Limit: 8", "InUse: 7 MaxInUse: 7", 200, lambda found: len(found) == 1),
    ],
)
def test_only_near_phrases_are_one_message(first, second, limit, are_joined):
    assert are_joined(failures(apart(first, second, limit - 1)))
    assert not are_joined(failures(apart(first, second, limit)))


@pytest.mark.parametrize(("distance", "kept"), [(199, "*"), (200, "_")])
def test_a_rule_just_under_the_bar_is_not_the_bar(distance, kept):
    text = "ran out of memory trying to allocate 9B " + apart("*" * 100, "_" * 100, distance)
    assert failures(text)[0].bar == kept * 100


@pytest.mark.parametrize(("less", "count"), [(255, 1), (256, 2)])
def test_a_request_rounded_to_chunks_is_the_same_request(less, count):
    assert (
        len(failures("ran out of memory trying to allocate 1.0KiB (rounded to 1024)" + request(1024 - less))) == count
    )


@pytest.mark.parametrize(("between", "printings"), [(49, 1), (50, 2)])
def test_a_repeat_is_sought_among_recent_failures(between, printings):
    text = "\n".join(map(request, [1, *range(2, 2 + between), 1]))
    assert [failure.requested_bytes for failure in failures(text)].count(1) == printings


@pytest.mark.parametrize(("count", "warnings"), [(1000, []), (1001, ["too_many"])])
def test_failures_are_limited_and_the_last_is_kept(count, warnings):
    found, hints = parse_log(["\n".join(map(request, range(1, count + 1)))])
    assert (len(found), found[-1].requested_bytes, [hint.kind for hint in hints]) == (1000, count, warnings)


@pytest.mark.parametrize("count", [200, 201])
def test_listed_buffers_are_limited(count):
    assert len(failures(request(9) + "\nBuffer 1:\nSize: 4B\nShape: f32[1]" * count)[0].buffers) == 200


@pytest.mark.parametrize(("layers", "modules"), [(9, ["jit_f"]), (10, [None])])
def test_markup_is_undone_to_a_limited_depth(layers, modules):
    quote = "&" + "amp;" * (layers - 1) + "#39;"
    text = f"{request(9)} executable_name={quote}jit_f{quote}"
    # The end of a block is unwrapped again with the next, so the phrase must lie well before it.
    assert [failure.module for failure in failures(text + ";" * 5000)] == modules


def test_the_longest_phrase_survives_the_end_of_a_block():
    name = "n" * 1500
    text = f'{request(9)} Buffer 1: Size: 4B op_name="{name}" Shape: f32[1]'
    cut = text.index('" Shape')
    assert parse_log([text[:cut], text[cut:]])[0][0].buffers[0].op_name == name


QUIET = ["step 1\n"] * 3
"""Blocks after which a log's text is skipped until it mentions memory."""


@pytest.mark.parametrize(("length", "lines"), [(65_536, [7]), (65_537, [])])
def test_the_end_of_the_block_before_an_error_is_read(length, lines):
    found, _ = parse_log([*QUIET, 'File "a.py", line 7, in f'.ljust(length), request(9)])
    assert [frame.line for frame in found[0].frames] == lines


@pytest.mark.parametrize(("length", "count"), [(64, 1), (65, 0)])
def test_a_keyword_split_between_blocks_is_found(length, count):
    blocks = [*QUIET, "Out " + "of mem".ljust(length), "ory allocating 9 bytes"]
    assert len(parse_log(blocks)[0]) == count


@pytest.mark.parametrize(("between", "marks"), [([], {"autotuning"}), (QUIET, set())])
def test_no_message_goes_on_across_skipped_blocks(between, marks):
    assert parse_log([AUTOTUNING, *between, request(9)])[0][0].marks - {"request"} == marks
