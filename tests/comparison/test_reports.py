import csv
import html
import io
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm_lightning.comparison import chart, page, report, sections, tables

SCRIPT = "</title></pre></svg><script>document.title='ran'</script><img src=x>"
FORMULA = '=SUM(1,2) | *a* [b](c) `d` _e_ &amp; "'
NAMES = {SCRIPT: [2.0, 2.02], FORMULA: [2.5, 2.53], "gclm_long": [3.0, 3.01]}

# Runs in a page that frames the report, and writes down what the browser made of it.
PROBE = """<iframe src="report.html" width="1200" height="900"></iframe><output></output><script>
onload = () => {
  const page = frames[0].document, all = (query, root = page) => [...root.querySelectorAll(query)];
  const bottom = box => box.y + box.height;
  const inside = (a, b) => a.left >= b.left && a.right <= b.right && a.top >= b.top && a.bottom <= b.bottom;
  document.querySelector("output").textContent = JSON.stringify({
    names: all("td .name").map(cell => cell.textContent),
    legend: all(".legend .name").map(entry => entry.textContent),
    samples: all("pre").map(sample => sample.textContent),
    active: all("script, [src], [href]").length,
    wide: page.documentElement.scrollWidth > 1200,
    charts: all(".chart").map(svg => ({
      lowest: all("polyline", svg).map(line => [bottom(line.getBBox()), line.parentNode.firstChild.textContent]),
      whole: all("text", svg).every(text => inside(text.getBoundingClientRect(), svg.getBoundingClientRect())),
    })),
  });
}</script>"""


def parts(standings, description=""):
    return [sections.ranking("", description, standings), *sections.curves(standings)]


def test_the_page_draws_in_a_browser_and_users_text_stays_text(ranked, tmp_path, monkeypatch):
    browser = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not browser:
        pytest.skip("there is no chromium on PATH")
    standings = ranked(NAMES)
    monkeypatch.setattr(page, "_sample", lambda standing: (FORMULA, SCRIPT))
    (tmp_path / "report.html").write_text(page.render([*NAMES], parts(standings, SCRIPT), standings), "utf-8")
    (tmp_path / "probe.html").write_text(PROBE)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync allow-file-access-from-files dump-dom"
    flags += " no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    command = [browser, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    shown = subprocess.run([*command, (tmp_path / "probe.html").as_uri()], capture_output=True, timeout=120, check=True)

    seen = json.loads(html.unescape(re.search("<output>(.*)</output>", shown.stdout.decode())[1]))
    assert (seen["names"], seen["legend"], seen["samples"]) == ([*NAMES], [*NAMES] * 2, [FORMULA + SCRIPT] * 3)
    assert not seen["active"] and not seen["wide"]
    assert len(seen["charts"]) == 6
    for drawn in seen["charts"]:
        assert [name for _, name in sorted(drawn["lowest"], reverse=True)] == [*NAMES]
        assert drawn["whole"]


def test_names_stay_text_in_markdown(ranked):
    markdown = pytest.importorskip("markdown")
    standings = ranked(NAMES)
    shown = markdown.markdown(report.markdown(parts(standings)), extensions=["tables"])
    assert set(re.findall(r"<(\w+)", shown)) == {"table", "thead", "tbody", "tr", "th", "td", "p"}
    assert [html.unescape(name) for name in re.findall(r"<tr>\s*<td>(.*?)</td>", shown)] == [*NAMES]


def test_names_are_not_formulas_in_the_spreadsheet(ranked):
    text = tables.spreadsheet(tables.ranking_rows(ranked(NAMES | {"@a": [4.0], "-1+1": [5.0], "\t=1": [6.0]})))
    rows = list(csv.DictReader(io.StringIO(text)))
    assert [row["config"] for row in rows] == [SCRIPT, f"'{FORMULA}", "gclm_long", "'@a", "'-1+1", "'\t=1"]
    assert [float(rows[1][key]) for key in ("val/bpb", "gap", "perf/memory_gb")] == pytest.approx([2.515, 0.505, 0.5])


@pytest.mark.parametrize(("partial", "xz"), [(True, 1.75), (False, 2.75)])
def test_every_report_marks_partial_scores_and_shows_the_compressor(ranked, partial, xz):
    standings = ranked({"a": [2.0]}, {"val/partial": partial, "val/xz_bpb": xz})
    found = parts(standings)
    for text in report.terminal(found), report.markdown(found), page.render(["a"], found, standings):
        assert ("2.0000 (partial)" in text) == partial
        assert f"{xz}" in text and ("No config beats xz" in text) == (xz < 2)
    (row,) = csv.DictReader(io.StringIO(tables.spreadsheet(found[0].rows)))
    assert (float(row["val/partial"]), float(row["val/xz_bpb"])) == (partial, xz)


def test_seeds_of_unequal_length_give_one_line_that_ends_at_their_mean():
    short, long = (np.array([1.0, 2.0]), np.array([5.0, 3.0])), (np.array([1.0, 2, 3, 4]), np.array([5.0, 4, 2, 1]))
    drawn = chart.Chart({"a": chart.mean_of([short, long])}, "tokens", "BPB", 5)
    across, up = ({label: at for at, label in ticks} for ticks in (drawn.x_ticks, drawn.y_ticks))
    assert drawn.lines["a"].dots[-1] == (across["3"], up["2"])


@given(st.floats(0, 10), st.floats(1e-4, 1e21))
def test_any_range_gets_a_few_ticks_inside_it(low, span):
    ticks = chart.ticks(low, low + span)
    assert 2 <= len(ticks) <= 6
    assert low - span * 1e-6 <= ticks[0] < ticks[-1] <= low + span * (1 + 1e-6)
