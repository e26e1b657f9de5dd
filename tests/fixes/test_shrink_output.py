"""What `shrink` shows. One real search is the manual's example; the others replay sample dumps."""

import contextlib
import gc
import io
import math
import os
import re
import runpy
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
from browser import CHROMIUM, chromium, opened
from samples import ROOT, SAMPLES
from shrink_fakes import FakeProblem

import hloscope
from hloscope.analysis.added_work import estimated_seconds, timing_device
from hloscope.api import shrinking
from hloscope.causes.catalog import CAUSES
from hloscope.fixes.search import Change
from hloscope.fixes.verification import Verification
from hloscope.model.hlo import Source
from hloscope.model.units import format_bytes
from hloscope.runtime import progress

MARKUP = "</pre><script>alert(1)</script>[red]$\\frac{$"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


def flat(shown):
    return " ".join(str(shown).split())


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    script = tmp_path_factory.mktemp("example") / "train.py"
    script.write_text(blocks("docs/shrink.md", "python")[0])
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        return SimpleNamespace(**runpy.run_path(str(script)), printed=printed.getvalue())


@pytest.fixture(scope="module")
def dumps():
    names = {"start": "gpu_cond_residuals", "fixed": "gpu_cond_residuals_fixed", "same": "gpu_cond_residuals"}
    return {state: hloscope.load(SAMPLES / name) for state, name in names.items()}


@pytest.fixture
def replay(dumps, monkeypatch):
    """`shrink` itself, with one ladder of the given rungs."""

    def run(rungs=("same", "fixed"), results=(), problem_options=(), **options):
        problem = FakeProblem(dumps | dict(results), {"start": [rungs]}, **dict(problem_options))
        monkeypatch.setattr(shrinking, "started", lambda *_: (problem, problem.start()))
        return hloscope.shrink(None, **options)

    return run


def test_the_readme_shows_the_manuals_example(example):
    assert blocks("README.md", "python")[0] in blocks("docs/shrink.md", "python")[0]
    shown, printed = (re.sub(r"\d[\d.,]*", "N", text) for text in (blocks("README.md", "text")[0], example.printed))
    assert shown == printed  # the figures vary with JAX's version


def test_the_text_has_the_compilers_own_sizes(example):
    shrunk, sizes = example.shrunk, []
    for jitted in (example.jax.jit(example.step), example.jax.jit(shrunk.function, **shrunk.jit_options)):
        stats = jitted.lower(example.points).compile().memory_analysis()
        sizes.append(stats.argument_size_in_bytes + stats.output_size_in_bytes + stats.temp_size_in_bytes)
    assert example.printed.startswith(f"{format_bytes(sizes[0])} -> {format_bytes(sizes[1])}, compiled\n")
    assert sum(edit.saving_bytes for edit in shrunk.edits) == pytest.approx(sizes[0] - sizes[1], abs=1024)


def test_chunks_are_estimated_to_add_little(example):
    table = example.shrunk.frontier
    assert table.edits[0] == () and table.added_work[0] == 0 and set(table.estimated_for) == {"cpu"}
    (chosen,) = table[table.chosen].itertuples()
    assert chosen.allocated_bytes == example.shrunk.after.allocated_bytes
    assert 0 < chosen.added_work < 0.15  # they repeat no product


def test_the_api_page_lists_the_members(example):
    section = (ROOT / "docs/api.md").read_text().partition("\n## `Shrunk`\n")[2].partition("\n## ")[0]
    listed = {name for cell in re.findall(r"^\| (`.*?) \|", section, re.M) for name in re.findall(r"`(\w+)", cell)}
    assert listed == {name for name in dir(example.shrunk) if not name.startswith("_")}


def test_dumps_last_as_long_as_either_analysis():
    import jax

    shrunk = hloscope.shrink(lambda x: x + 1, jax.ShapeDtypeStruct((8,), "float32"), budget="1MiB")
    assert "unchanged" in str(shrunk) and "already" in str(shrunk) and "What remains" not in str(shrunk)
    analyses, path = [shrunk.before, shrunk.after], shrunk.after.path
    del shrunk
    while analyses:
        gc.collect()
        assert os.path.exists(path)
        analyses.pop()
    gc.collect()
    assert not os.path.exists(path)


def test_added_work_is_unknown_where_trips_depend_on_data(replay):
    import jax

    def halve(x):
        return jax.lax.while_loop(lambda x: x.sum() > 1, lambda x: x / 2, x)

    looping = hloscope.analyze(halve, jax.ShapeDtypeStruct((4096,), "float32"))
    shrunk = replay(["loop"], {"loop": looping})
    assert shrunk.frontier.added_work.isna().tolist() == [False, True]
    assert "Added work is unknown" in str(shrunk) and "unknown" in shrunk.plot().axes[0].get_xlabel()


def test_a_tpu_is_estimated_as_a_tpu_with_every_trip():
    explanation = hloscope.load(SAMPLES / "tpu_scan_residuals")._explanation
    device = timing_device(explanation.dump)
    assert device.name.startswith("tpu") and estimated_seconds(explanation, device) > 0


def test_if_nothing_fits_it_says_what_remains_and_why(replay):
    results = {"bad": hloscope.HloscopeError("no such\noption"), "slow": KeyboardInterrupt()}
    shrunk = replay(["bad", "same", "slow"], results, {"notes": ["A callback was left alone."] * 2}, budget="50MiB")
    text = flat(shrunk)
    assert shrunk.fits is False and shrunk.edits == [] and text.count("A callback was left alone.") == 1
    for said in (
        "does not fit the budget of 50 MiB: the smallest program found is 1,826 MiB over",
        "82% activations",
        "alone take 96 MiB, more than the budget",
        "[cond_residuals]",
        '"Do bad" did not compile, and was left out: no such option',
        "cut short after trying 2 edits",
    ):
        assert said in text
    assert "donates" not in text


def test_donation_stays_advice():
    import jax

    shrunk = hloscope.shrink(lambda x: x + 1, jax.ShapeDtypeStruct((1 << 20,), "float32"), budget="6MiB")
    assert not shrunk.fits and "never donates" in str(shrunk) and "donate_argnums" in str(shrunk)


def test_a_plan_says_so_and_doubts_a_narrow_fit(replay, dumps):
    from dataclasses import replace

    def planned(analysis):
        record = replace(analysis._explanation.record, target="l4")
        return SimpleNamespace(_files=analysis._files, _explanation=replace(analysis._explanation, record=record))

    results = {state: planned(analysis) for state, analysis in dumps.items()}
    size = dumps["fixed"].allocated_bytes
    narrow, wide = (flat(replay(results=results, budget=budget)) for budget in (size, 1.5 * size))
    assert wide.startswith(f"1,876 MiB -> {format_bytes(size)}, planned for l4 It fits")
    assert "plan's error" in narrow and "plan's error" not in wide


def test_the_plot_has_each_candidate_and_the_budget(replay):
    shrunk = replay(budget="1GiB")
    (axes,) = shrunk.plot().axes
    drawn = sorted(tuple(place) for marks in axes.collections for place in marks.get_offsets().tolist())
    rows = sorted((100 * row.added_work, row.allocated_bytes / 2**20) for row in shrunk.frontier.itertuples())
    assert drawn == rows and len(rows) == 3
    assert "estimated for" in axes.get_xlabel() and list(axes.lines[-1].get_ydata()) == [1024, 1024]


@pytest.mark.slow
@pytest.mark.skipif(CHROMIUM is None, reason="no Chromium on PATH")
def test_the_report_fits_a_phone_and_keeps_text_as_text(replay, tmp_path):
    code = f"{MARKUP}\n    {'x' * 300}"
    change = Change(MARKUP, MARKUP + "\x1b[31m", (Source(__file__, 1),), code)
    shrunk = replay(problem_options={"change": lambda _: change, "notes": [MARKUP]})
    assert f"\n         {'x' * 300}\n" in str(shrunk) and "\x1b" not in str(shrunk)
    assert "One real search" in shrunk.report(tmp_path / "r.html")
    assert "One real search" not in shrunk.report(source=False)
    with chromium() as browser, opened(browser, tmp_path / "r.html") as page:
        page.set_viewport_size({"width": 390, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        assert page.inner_text(".edit pre") == code and page.inner_text("#caveats") == MARKUP
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True, True]
        assert format_bytes(shrunk.after.allocated_bytes) in page.inner_text("#candidates .chosen")


@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_a_terminal_shows_the_bar_and_it_is_wiped(replay, monkeypatch, is_terminal):
    stream = type("Stream", (io.StringIO,), {"isatty": lambda _: is_terminal})()
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "_TICK_SECONDS", 0.001)
    compile_now = FakeProblem.compile

    def compile_slowly(problem, state):
        with progress.waiting("an inner wait"):
            seen, deadline = stream.tell(), time.monotonic() + 30
            while is_terminal and stream.getvalue()[seen:].count("\r") < 2 and time.monotonic() < deadline:
                time.sleep(0.001)
        return compile_now(problem, state)

    monkeypatch.setattr(FakeProblem, "compile", compile_slowly)
    replay(["fixed", "same"], budget=1)
    shown = stream.getvalue()
    if is_terminal:
        assert re.search("█+░+ .* MiB, trying edit 2, same", shown) and "inner" not in shown
        assert shown.endswith(progress._CLEAR_LINE)
    else:
        assert shown == ""


def test_a_notebook_shows_the_bar_in_one_output(replay, monkeypatch):
    shown = []

    def display(data, **_):
        shown.append(data["text/plain"])
        return SimpleNamespace(update=display)

    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=None)))
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=display))
    replay()
    assert [text.partition("trying ")[2] for text in shown[1:-1]] == ["edit 1, same", "edit 2, fixed"]
    assert shown[-1] == ""


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("budget", value) for value in ("lots", 0, -1, 0.5, True, math.nan, [1])),
        *(("time_budget", value) for value in ("30s", -1, True, math.nan)),
    ],
)
def test_a_bad_budget_is_refused_before_anything_is_compiled(name, value):
    with pytest.raises(hloscope.HloscopeError, match=f"^{name}.*{re.escape(repr(value))}"):
        hloscope.shrink(None, **{name: value})


def test_no_time_gives_the_program_as_it_is(replay):
    shrunk = replay(time_budget=0)
    assert shrunk.edits == [] and "cut short" in str(shrunk) and "No edit was found" not in str(shrunk)


def test_a_verification_reads_as_a_sentence():
    assert repr(Verification(0.0, None, 0.01, 0.012)) == "Results are equal. A call: 10.00 ms -> 12.00 ms, measured."
    assert "by 2.0e-07 at most (relative), in w." in repr(Verification(2e-7, "w", 1, 1))
    assert "more than rounding, in w." in repr(Verification(math.inf, "w", 1, 1))


@pytest.mark.parametrize(
    ("sample", "is_named"),
    [
        ("gpu_fusion_fan_in", True),
        ("tf2.13_fusion_fan_in", True),
        ("tf_cond_residuals", True),
        ("gpu_captured_constant", False),
        ("gpu_healthy", False),
    ],
)
def test_explain_and_fit_name_shrink_only_where_it_has_an_edit(sample, is_named):
    analysis = hloscope.load(SAMPLES / sample)
    over, within = (hloscope.fit(analysis, budget=analysis.allocated_bytes - less) for less in (1, 0))
    assert ["hloscope.shrink(" in str(shown) for shown in (analysis, over, within)] == [is_named, is_named, False]


def test_the_causes_that_promise_a_jax_edit_have_one():
    from hloscope.causes.edits import kinds_against
    from hloscope.fixes.jax.catalog import FIRST, PREDICTED, TRIED

    promised = {kind for cause in CAUSES for kind in kinds_against(cause, "jax")}
    assert promised and promised <= {kind for rewrite in (*FIRST, *PREDICTED, *TRIED) for kind in rewrite.kinds}


def test_naming_shrink_imports_nothing_heavy():
    code = "import sys, hloscope; hloscope.shrink; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"jax", "tensorflow", "keras", "numpy", "pandas", "matplotlib", "IPython"} & set(loaded)
