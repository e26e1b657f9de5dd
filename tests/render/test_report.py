"""The HTML report, in a real browser."""

import json
import re
import shutil
import subprocess
import sys

import pytest
from browser import opened
from playwright.sync_api import expect
from samples import SAMPLES, file_of, make_hostile, replace_in

import hloscope


@pytest.mark.slow
def test_views_are_linked(visit, cli, tmp_path):
    assert cli("report", SAMPLES / "gpu_cond_residuals", "-o", tmp_path / "r.html").status == 0
    analysis = hloscope.load(SAMPLES / "gpu_cond_residuals")
    peak, live = analysis.timeline.live_bytes.idxmax(), analysis.timeline.live_bytes
    page = visit(tmp_path / "r.html")
    expect(page.locator("#headline")).to_contain_text("1,876 MiB")
    expect(page.locator("#step")).to_contain_text(f"Step {peak} (the peak)")
    page.click(".finding h3")
    held = [buffer for buffer in analysis.live_at_peak if buffer.cause == "cond_residuals"]
    expect(page.locator("#buffer-count")).to_contain_text(f"finding 1: {len(held)} buffers live")
    expect(page.locator("#diagram .node.chosen")).to_have_count(4)
    expect(page.locator("#source .chosen").last).to_contain_text("lax.cond(")
    expect(page.locator("#flame .chosen").last).to_be_visible()

    for _ in range(3):
        page.keyboard.press("Shift+ArrowLeft")
    expect(page.locator("#step")).to_contain_text(f"Step {peak - 30}: {live[peak - 30] / 2**20:,.0f} MiB live")
    expect(page.locator("#flame div").first).to_contain_text(f"{live[peak - 30] / 2**20:,.0f} MiB")
    page.click("#timeline", position={"x": 70, "y": 100})
    expect(page.locator("#step")).to_contain_text("Step 1: 96 MiB live")

    page.click("#to-peak")
    page.fill("#search", "s8[33554432]")
    page.check("#only-live")
    page.click("#widen")
    expect(page.locator("#buffers tbody tr")).to_have_count(1)
    page.click("#buffers tbody td")
    expect(page.locator("#details")).to_contain_text("32 MiB, s8[33554432]")
    expect(page.locator(".finding.chosen")).to_have_count(0)
    page.fill("#search", "")
    page.click("#buffers th button")
    expect(page.locator("#buffers tbody td").first).to_have_text(re.compile(r"^\d B$"))

    page.locator("#map").scroll_into_view_if_needed()
    box = page.locator("#map").bounding_box()
    page.mouse.move(box["x"] + 300, box["y"] + 60)
    page.mouse.down()
    page.mouse.move(box["x"] + 400, box["y"] + 60)
    page.mouse.up()
    assert 20 < page.evaluate("state.to - state.from") < 70


def test_dump_text_stays_text(browser, copy_of, tmp_path):
    folder = make_hostile(copy_of("gpu_fusion_fan_in"))
    replace_in(folder, "jit(fusion_fan_in)/dot_general", "</script><script>alert(1)</script>@@script@@/<img src=x>")
    hloscope.load(folder).report(tmp_path / "r.html")
    with opened(browser, tmp_path / "r.html") as page:
        expect(page.locator(".finding .where").first).to_contain_text('{{x}} "q"')
        expect(page.locator("#buffers")).to_contain_text("<img src=x>")
        assert page.locator("script, img").count() == 2


def test_missing_parts_are_named(visit, cli, copy_of, tmp_path):
    bare = copy_of("gpu_healthy")
    file_of(bare, "before_optimizations.txt").unlink()
    hlo = file_of(bare, "after_optimizations.txt")
    hlo.write_text(re.sub(r", metadata=\{[^}]*\}", "", hlo.read_text()))
    for dump, words in (
        (bare, ["no eager estimate", "names no line"]),
        (SAMPLES / "gpu_oom_attention", ["only HLO", "f32[16,4096,4096]"]),
    ):
        cli("report", dump, "-o", tmp_path / "r.html")
        page = visit(tmp_path / "r.html")
        assert [word for word in words if word not in page.inner_text("body")] == []


def test_diff_page_has_both_sides(visit, cli, tmp_path):
    cli("diff", SAMPLES / "gpu_fusion_fan_in", SAMPLES / "gpu_fusion_fan_in_fixed", "-o", tmp_path / "d.html")
    page = visit(tmp_path / "d.html")
    expect(page.locator("#changes tr").first).to_contain_text("fusion_fan_in")
    page.click("text=Explore B")
    expect(page.locator("#headline")).to_contain_text("needs 304 MiB")


def test_notebook_output_is_isolated_and_can_be_shown_twice(visit, tmp_path):
    analysis = hloscope.load(SAMPLES / "gpu_fusion_fan_in")
    shown = [analysis, analysis, analysis.findings[0], analysis.diagram()]
    (tmp_path / "n.html").write_text('<link rel="icon" href="data:,">' + "".join(item._repr_html_() for item in shown))
    page = visit(tmp_path / "n.html")
    assert page.locator(".finding, style").count() == 0
    for at in range(3):
        expect(page.frame_locator("iframe").nth(at).locator(".finding").first).to_contain_text("total = total +")


def test_a_finding_in_a_notebook_shows_markup_in_names_as_text(browser, tmp_path):
    folder = make_hostile(shutil.copytree(SAMPLES / "gpu_fusion_fan_in", tmp_path / "dump"))
    frame = hloscope.load(folder).findings[0]._repr_html_()
    (tmp_path / "n.html").write_text('<link rel="icon" href="data:,">' + frame, encoding="utf-8")
    with opened(browser, tmp_path / "n.html") as page:
        expect(page.frame_locator("iframe").locator(".where").first).to_contain_text('<b>$\\frac{$ {{x}} "q" \\N &amp;')


def test_jinja2_is_imported_only_when_html_is_made():
    program = """
import sys, hloscope
from hloscope.cli.main import main
main(["explain", sys.argv[1]])
main(["scan", sys.argv[1]])
assert "jinja2" not in sys.modules
hloscope.load(sys.argv[1]).report()
assert "jinja2" in sys.modules
"""
    subprocess.run([sys.executable, "-c", program, SAMPLES / "gpu_healthy"], check=True)


def test_no_source_leaves_the_code_out(cli, tmp_path):
    cli("report", SAMPLES / "gpu_fusion_fan_in", "-o", tmp_path / "r.html", "--no-source")
    assert "jnp.tanh(x @ w)  # culprit" in hloscope.load(SAMPLES / "gpu_fusion_fan_in").report()
    assert "jnp.tanh(x @ w)  # culprit" not in (tmp_path / "r.html").read_text()


def test_perfetto_trace_holds_the_timeline(cli, tmp_path):
    cli("timeline", SAMPLES / "gpu_cond_residuals", "-o", tmp_path / "t.json")
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    totals = [e["args"]["total"] for e in events if e["name"] == "live bytes" and e["pid"] == 1]
    assert totals == list(hloscope.load(SAMPLES / "gpu_cond_residuals").timeline.live_bytes)
    assert [e["id"] for e in events if e["ph"] == "b"] == [e["id"] for e in events if e["ph"] == "e"] != []
