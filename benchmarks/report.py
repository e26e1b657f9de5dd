"""Size, opening time and click time of a dump's HTML report, in headless Chromium.

usage: python benchmarks/report.py DUMP
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from browser import chromium, opened  # noqa: E402

import hloscope  # noqa: E402

# From the click until the frame after it has been painted.
CLICK = """async (selector) => {
  const start = performance.now();
  document.querySelector(selector).click();
  await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  return performance.now() - start;
}"""

with tempfile.TemporaryDirectory() as folder, chromium() as browser:
    file = Path(folder, "report.html")
    hloscope.load(sys.argv[1]).report(file)
    start = time.perf_counter()
    with opened(browser, file) as page:
        page.evaluate(CLICK, "body")
        print(f"{file.stat().st_size / 1e6:.1f} MB, opens in {time.perf_counter() - start:.2f} s")
        for selector in (".finding", "#buffers tbody tr", "#to-peak"):
            print(f"click on {selector}: {statistics.median(page.evaluate(CLICK, selector) for _ in range(9)):.0f} ms")
