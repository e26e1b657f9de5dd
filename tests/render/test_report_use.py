"""The pages as people use them: by keyboard, by finger, on a phone and in the dark."""

import io
import re

import matplotlib.image
import pytest
from playwright.sync_api import expect
from samples import SAMPLES, file_of, replace_in

import hloscope
from hloscope.model.units import format_bytes

VIEW = "[state.from, state.to]"
FOCUS = "document.activeElement"
# Words that are set over several lines, though the screen has room for them.
BROKEN_WORDS = """() => {
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), broken = [], range = new Range();
  for (let node; (node = walker.nextNode()); ) {
    if (node.parentElement.closest("script, #views, details")) continue;
    for (const word of node.data.matchAll(/(?<!\\S)[\\w.:]{2,24}(?!\\S)/g)) {
      range.setStart(node, word.index);
      range.setEnd(node, word.index + word[0].length);
      if (new Set([...range.getClientRects()].map((box) => box.top)).size > 1) broken.push(word[0]);
    }
  }
  return broken;
}"""


@pytest.fixture(scope="module")
def sharded():
    return hloscope.load(SAMPLES / "gpu8_replicated_adam")


@pytest.fixture(scope="module")
def report(sharded, tmp_path_factory):
    file = tmp_path_factory.mktemp("report") / "r.html"
    sharded.report(file)
    return file


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


@pytest.mark.slow
def test_tab_reaches_every_control_and_arrows_every_row(visit, report):
    page = visit(report)
    page.evaluate("window.visited = []; addEventListener('focusin', (event) => visited.push(event.target))")
    press(page, *["Tab"] * 62)
    controls = "button, select, input, summary, #answer a, #timeline, .roving"
    missed = """(all) => all.filter((node) => node.checkVisibility() && !visited.some((v) => node.contains(v)))
        .map((node) => node.outerHTML.slice(0, 80))"""
    assert page.locator(controls).evaluate_all(missed) == []

    page.focus("#buffers th button")
    press(page, "Enter", "Enter")
    assert page.evaluate(f"{FOCUS}.textContent") == "Size ▾"
    page.focus("#buffers tbody tr")
    press(page, "ArrowDown", "ArrowDown", "Enter")
    assert page.evaluate(f"[{FOCUS}.sectionRowIndex, {FOCUS}.classList.contains('chosen')]") == [2, True]
    page.focus("#more")
    press(page, "Enter", "End")
    assert page.evaluate(f"{FOCUS}.sectionRowIndex") == page.locator("#buffers tbody tr").count() - 1 > 300


def test_a_remedy_can_be_copied_and_has_its_manual(visit, report, sharded):
    page = visit(report)
    page.click(".remedy", click_count=3)
    press(page, "Control+c")
    page.focus("#search")
    press(page, "Control+v")
    assert page.input_value("#search").strip() == f"Remedy: {sharded.findings[0].remedy}"

    page.click("[data-finding='2'] summary")
    expect(page.locator("[data-finding='2'] pre").first).to_contain_text("jax.checkpoint")
    expect(page.locator("[data-finding='2'] .remedy code")).to_have_text("hloscope fit")
    assert not re.search("`|docs/", page.inner_text("body"))


def test_zooming_keeps_the_step_and_the_choice(visit, report):
    page = visit(report)
    page.click(".finding .show")
    whole, kept = page.evaluate(VIEW), page.inner_text("#status")
    press(page, "+")
    start, end = page.evaluate(VIEW)
    assert end - start == whole[1] / 2
    page.click("[data-zoom=later]")
    assert page.evaluate(VIEW) == [start + whole[1] / 4, end + whole[1] / 4]
    press(page, "0")
    assert page.evaluate(VIEW) == whole
    for canvas in ("#timeline", "#map"):
        page.click("[data-zoom=in]")
        assert page.evaluate(VIEW) != whole
        page.dblclick(canvas, position={"x": 300, "y": 200})
        assert (page.evaluate(VIEW), page.inner_text("#status")) == (whole, kept)


def test_fingers_zoom_the_timeline_and_scroll_over_the_diagram(visit, report):
    page = visit(report, 390)
    session = page.context.new_cdp_session(page)

    def swipe(selector, *fingers):
        """Each finger goes from x, y by dx, dy."""
        page.locator(selector).evaluate("(node) => node.scrollIntoView()")
        top = page.locator(selector).bounding_box()["y"]
        for at in range(5):
            points = [{"x": x + dx * at / 4, "y": top + y + dy * at / 4} for x, y, dx, dy in fingers]
            kind = "touchMove" if at else "touchStart"
            session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

    steps = page.evaluate("state.to")
    swipe("#timeline", (200, 100, -40, 0), (240, 100, 40, 0))
    assert page.evaluate("state.to - state.from") == pytest.approx(steps / 3, abs=2)
    swipe("#timeline", (120, 100, 150, 0))
    assert page.evaluate("state.to - state.from") == pytest.approx(steps / 6, abs=4)
    expect(page.locator("#step")).to_contain_text("(the peak)")
    swipe("#diagram", (200, 100, 0, 200))
    page.wait_for_function("() => document.getElementById('diagram').getBoundingClientRect().top > 100")


@pytest.mark.slow
def test_every_page_fits_every_width(visit, cli, report, tmp_path):
    pair = SAMPLES / "gpu_cond_residuals", SAMPLES / "gpu_cond_residuals_fixed"
    cli("diff", *pair, "-o", tmp_path / "d.html")
    cli("scan", SAMPLES / "gpu_healthy", SAMPLES / "gpu_fusion_fan_in", "-j", 1, "-o", tmp_path / "s #1.html")
    for file in (report, tmp_path / "d.html", tmp_path / "s #1.html"):
        page = visit(file)
        for width in (390, 640, 1280):
            page.set_viewport_size({"width": width, "height": 800})
            assert (page.evaluate("document.documentElement.scrollWidth"), page.evaluate(BROKEN_WORDS)) == (
                width,
                [],
            )
            assert page.locator(".finding, tbody").first.bounding_box()["y"] < 600
        if file.name == "s #1.html":
            page.click("tbody a")
            expect(page.locator("#headline")).to_contain_text("912 MiB")
            page.click("#index")
            expect(page.locator("h1")).to_contain_text("2 modules")


def test_roles_layers_and_sharding_match_the_analysis(visit, report, sharded):
    page = visit(report)
    expect(page.locator("#sharding tbody tr").first).to_contain_text(sharded.sharding.arguments[0].name)
    at_peak = "state.side.bands.role.map((band) => [band.role, band.ceiling[state.step]])"
    bands = page.evaluate(at_peak)
    sizes = {role: top - below for (role, top), (_, below) in zip(bands, [("", 0), *bands], strict=False)}
    assert {role.replace(" ", "_"): size for role, size in sizes.items() if size} == {
        role: size for role, size in sharded.roles.items() if size
    }
    page.click("#roles a")
    expect(page.locator("#color-by")).to_have_value("role")
    expect(page.locator("#details")).to_contain_text("optimizer state: 2,048 MiB live")

    layers = [(layer.name, format_bytes(layer.bytes)) for layer in sharded.layers.children]
    shown = page.locator(".layer").evaluate_all("(rows) => rows.map((r) => [...r.children].map((c) => c.textContent))")
    assert [tuple(cells[:2]) for cells in shown] == [*layers, ("(in no layer)", format_bytes(sharded.layers.own_bytes))]
    page.click(".layer")
    expect(page.locator("#details")).to_contain_text(f"layer {layers[0][0]}: {layers[0][1]} live")
    assert set(page.locator("#buffers td:nth-child(7)").all_inner_texts()) == {layers[0][0]}


def test_the_layer_tree_opens_by_key(visit, copy_of, tmp_path):
    folder = copy_of("gpu8_replicated_adam")
    for part in ("up", "down"):
        replace_in(folder, f"[\\'{part}\\']", f"[\\'{part}\\'][\\'kernel\\']")
    analysis = hloscope.load(folder)
    analysis.report(tmp_path / "r.html")
    part = analysis.layers.children[0].children[0]
    page = visit(tmp_path / "r.html")
    page.focus(".layer[aria-expanded]")
    press(page, "ArrowRight", "ArrowDown", "Enter")
    expect(page.locator("#step")).to_contain_text("(the peak)")
    expect(page.locator("#details")).to_contain_text(f"/{part.name}: {format_bytes(part.bytes)} live")
    press(page, "ArrowLeft", "ArrowLeft")
    expect(page.locator(".layer[aria-level='2']")).to_have_count(0)
    expect(page.locator(".layer[aria-expanded]").first).to_be_focused()
    expect(page.locator("#step")).to_contain_text("(the peak)")


def test_every_link_shows_memory_whatever_was_searched_for(visit, report):
    page = visit(report)
    for control in page.locator("#answer :is(a[data-line], a[data-role], .show)").all():
        page.fill("#search", "nothing has this name")
        control.click()
        expect(page.locator("#details")).to_contain_text(re.compile(r"[1-9][\d,.]* .?i?B live"))
        expect(page.locator("#buffer-count")).to_contain_text(re.compile(r": [1-9][\d,]* buffers? live"))


def test_a_phone_shows_each_layers_number_and_the_whole_example(visit, copy_of, tmp_path):
    folder = copy_of("gpu8_replicated_adam")
    replace_in(folder, "params[", "a_long_name_" * 5 + "params[")
    hloscope.load(folder).report(tmp_path / "layers.html")
    page = visit(tmp_path / "layers.html", 390)
    room = """(name) => {
      const range = new Range();
      range.selectNode(name.lastChild);
      return [name.lastChild.data, range.getBoundingClientRect().right <= name.getBoundingClientRect().right + 1];
    }"""
    assert page.locator(".layer .name", has_text="a_long_name").first.evaluate(room) == ["7]", True]

    hloscope.load(SAMPLES / "tpu_scan_residuals").report(tmp_path / "loop.html")
    page = visit(tmp_path / "loop.html", 390)
    page.click(".manual summary")
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert page.locator(".finding").first.evaluate("(card) => card.scrollWidth - card.clientWidth") == 0


def test_what_is_in_no_layer_stands_where_its_size_puts_it(visit, copy_of, tmp_path):
    folder = copy_of("gpu8_replicated_adam")
    for index in range(6):
        for argument in ("params", "mu", "nu"):
            replace_in(folder, f"{argument}[{index}]", "")
    analysis = hloscope.load(folder)
    assert analysis.layers.own_bytes > analysis.layers.children[0].bytes
    analysis.report(tmp_path / "r.html")
    expect(visit(tmp_path / "r.html").locator(".layer").first).to_contain_text("(in no layer)")


def test_a_diff_says_which_side_a_link_leads_to(visit, cli, tmp_path):
    cli("diff", SAMPLES / "gpu_cond_residuals", SAMPLES / "gpu_cond_residuals_fixed", "-o", tmp_path / "d.html")
    page = visit(tmp_path / "d.html")
    for side, name in ((1, "B (after)"), (0, "A (before)")):
        page.locator(f"#changes a[data-side='{side}']").first.click()
        expect(page.locator("#step")).to_contain_text(name)


def test_a_source_link_opens_its_line_however_long_the_name(visit, copy_of, tmp_path):
    folder = copy_of("gpu_fusion_fan_in")
    replace_in(folder, "jax_cases.py", "a_very_long_name_" * 8 + ".py")
    hloscope.load(folder).report(tmp_path / "r.html")
    page = visit(tmp_path / "r.html", 390)
    page.click(".finding a")
    expect(page.locator("#source .lead i")).to_have_text("73")
    expect(page.locator("#source .lead")).to_be_in_viewport()
    assert {line[-7:] for line in page.locator("#buffers a").all_inner_texts()} == {"_.py:73"}
    link = page.locator("#buffers a").first.bounding_box()
    assert link["x"] + link["width"] < 390


def test_a_buffer_of_another_step_is_listed_and_found(visit, tmp_path):
    analysis = hloscope.load(SAMPLES / "gpu_two_peaks")
    analysis.report(tmp_path / "r.html")
    arrays = {shape for shape in analysis.buffers["shape"] if not shape.startswith("(")}
    absent = min(arrays - {buffer.shape for buffer in analysis.live_at_peak})
    page = visit(tmp_path / "r.html")
    page.fill("#search", absent)
    expect(page.locator("#buffers tbody tr").first).to_contain_text(absent)
    page.check("#only-live")
    expect(page.locator("#buffer-count")).to_contain_text(re.compile(r"0 buffers live .* [1-9]\d* at other steps"))
    page.click("#widen")
    press(page, "Enter")
    expect(page.locator("#buffers tr.chosen:not(.elsewhere)")).to_have_count(1)


def test_a_finding_without_buffers_says_why(visit, copy_of, tmp_path):
    folder = copy_of("gpu_fusion_fan_in")
    file_of(folder, "values.txt").unlink()  # it states the total
    plan = file_of(folder, "buffer-assignment.txt")
    plan.write_text(re.sub(r"(?<=size )\d+(?=.*preallocated-temp)", str(1 << 30), plan.read_text()))
    hloscope.load(folder).report(tmp_path / "r.html")
    page = visit(tmp_path / "r.html")
    page.click(".finding:has(h3:has-text('fragmentation')) .show")
    expect(page.locator("#details")).to_contain_text("not buffers but the gaps between them")


def test_the_diagram_is_readable_and_dark_in_the_dark(visit, report):
    page = visit(report, 390)
    page.emulate_media(color_scheme="dark")
    sizes = "(texts) => texts.map((text) => text.getAttribute('font-size') * text.getScreenCTM().a)"
    assert min(page.locator("#diagram text").evaluate_all(sizes)) > 10.9
    assert matplotlib.image.imread(io.BytesIO(page.locator("#diagram").screenshot()))[..., :3].mean() < 0.3


def test_the_answer_shows_without_scripts(browser, report):
    page = browser.new_page(java_script_enabled=False)
    page.goto(report.as_uri())
    assert [
        text for text in ("3,576 MiB", "Shard opt_state", "need JavaScript") if text not in page.inner_text("body")
    ] == []
    assert not page.is_visible("#views")
    page.close()
