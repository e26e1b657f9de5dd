"""However a log was saved and wherever it was cut, it gives the same verdict or a more careful one."""

import json
import random
import string
import textwrap

import pytest
from test_log_wordings import WORDINGS
from test_logs import LOGS

import hloscope

FULL_POOL = (
    "Allocator (GPU_0_bfc) ran out of memory trying to allocate 2.00GiB (rounded to 2147483648)requested by op\n"
    "Stats:\nLimit:      12884901888\nInUse:      11811160064\nMaxInUse:   11811160064\nNumAllocs:  6\n\n"
    f"{'*' * 92}{'_' * 8}\nRESOURCE_EXHAUSTED: Out of memory while trying to allocate 2147483648 bytes.\n"
)
TEXTS = {name: case[0] for name, case in (LOGS | WORDINGS).items() if len(case[0]) < 3000} | {"full pool": FULL_POOL}


def figures(text):
    try:
        failures = hloscope.read_log(text).failures
    except hloscope.HloscopeError:
        return []
    return [(f.verdict, f.requested_bytes, f.memory_space, f.evidence, f.buffers) for f in failures]


def any_prefix(chance):
    """Words, punctuation and counters in any order. The counters change from line to line."""
    word = "".join(chance.choices(string.ascii_letters, k=chance.randint(1, 8)))
    pieces = [word, "{n}", "{n:06}", "2026-01-02", "03:04:{n:02},123", "E", "B", "G", *"[]()|:-.+#>", " ", " ", "\t"]
    return "".join(chance.choices(pieces, k=chance.randint(1, 8))) + chance.choice([" ", "\t", ": ", "] ", "|"])


def prefixed(text, prefix, first=1):
    return "".join(prefix.format(n=n) + line for n, line in enumerate(text.splitlines(True), first))


@pytest.mark.parametrize("name", TEXTS)
def test_any_prefix_changes_nothing(name):
    chance, text = random.Random(name), TEXTS[name]
    wrapped = "\n".join(textwrap.fill(line, 110) for line in text.splitlines()) + "\n"
    for _ in range(12):
        prefix = any_prefix(chance)
        saved = prefixed(chance.choice([text, wrapped]), prefix, chance.randint(0, 120))
        assert figures(saved) == figures(text), prefix


@pytest.mark.parametrize("name", TEXTS)
def test_any_cut_gives_the_same_verdict_or_none(name):
    chance, text = random.Random(name), TEXTS[name]
    ((verdict, requested_bytes, *_),) = figures(text)
    for _ in range(40):
        saved = prefixed(text, any_prefix(chance)) if chance.random() < 0.5 else text
        at = chance.randrange(len(saved))
        cut = saved[:at] + chance.choice(["", "\n", "\n[truncated]\n"]) if chance.random() < 0.7 else saved[at:]
        for got_verdict, got_bytes, *_ in figures(cut):
            assert got_verdict in (verdict, "unknown"), cut
            # What is left may state another of the log's sizes, but never a piece of a number.
            assert got_bytes is None or got_bytes >= requested_bytes * 0.95, cut


def test_no_cut_of_the_statistics_makes_a_number_small():
    start = FULL_POOL.index("Limit")
    for at in range(start, FULL_POOL.index("NumAllocs")):
        for end in ("", "\n", "\n2026-01-02 next run"):
            ((verdict, _, _, evidence, _),) = figures(FULL_POOL[:at] + end)
            assert verdict == "unknown" or "11.0 GiB of the pool's 12.0 GiB" in evidence
            assert "pool may take" not in evidence or "12.0 GiB" in evidence
    assert hloscope.read_log(FULL_POOL[: start + 15]).failures[0].is_cut


def test_a_long_prefixed_log_reads_as_a_short_one():
    assert figures(prefixed(FULL_POOL * 100, "2026-01-02 03:04:05,{n} - train - ERROR - ")) == figures(FULL_POOL)


def test_a_unit_is_not_taken_from_the_next_line():
    assert figures("Out of memory while trying to allocate 96\nBufferAssignment OOM Debugging.")[0][1] is None


def notebook(lines, **options):
    error = {"output_type": "error", "ename": "RuntimeError", "traceback": [f"\x1b[0;31m{x}\x1b[0m" for x in lines]}
    return json.dumps({"cells": [{"cell_type": "code", "source": ["f()"], "outputs": [error]}]}, **options)


FORMS = {
    "docker": lambda lines: "\n".join(json.dumps({"log": f"{x}\n", "time": "2026-01-02T03:04:05Z"}) for x in lines),
    "cloud": lambda lines: json.dumps([{"id": n, "textPayload": x} for n, x in enumerate(lines)], indent=2),
    "list": lambda lines: "[" + "\n,".join(json.dumps({"time": 1.5, "data": f"{x}\n"}) for x in lines) + "\n]",
    "notebook": lambda lines: notebook(lines, indent=1),
    "notebook on one line": notebook,
    "numbers on their own lines": lambda lines: "".join(f"{n}\n{x}\n" for n, x in enumerate(lines, 98)),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["full pool", "peak buffers", "tpu padding", "growing pool"])
def test_a_saved_form_changes_nothing(name, form):
    assert figures(FORMS[form](TEXTS[name].splitlines())) == figures(TEXTS[name])
