"""The reports, read back with parsers."""

import csv
import html
import json
import re
from html.parser import HTMLParser
from pathlib import Path

import pandas as pd
import pytest

from lm_lightning.comparison import charts, report, scores
from lm_lightning.training.run.folder import RunFolder
from tests.comparison.folders import FLAGS, table
from tests.runs import run

NAMES = ["</pre></svg><script>alert(1)</script><img src=x>", '=SUM(1,2) | *a* [b](c) `d` _e_ &amp; "', r"_$\bad{$ 世界"]


class Page(HTMLParser):
    """Every tag and attribute of a page, and the text under each kind of tag."""

    def __init__(self, path):
        super().__init__()
        self.attributes, self.texts = [], {}
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.attributes += attributes
        self.texts.setdefault(tag, [])

    def handle_endtag(self, tag):
        self.lasttag = "html"

    def handle_data(self, data):
        if data.strip():
            self.texts[self.lasttag].append(data.strip())


@pytest.fixture
def written(tmp_path):
    figure, (axes,) = charts.panels(1)
    for name in NAMES:
        axes.plot([1, 2], [3, 4], **charts.style(NAMES, name))
    names, cells = (
        pd.DataFrame({"config": [*NAMES, "@a", "-1+1", "\t=1"], "gap": -0.5}),
        pd.DataFrame({NAMES[0]: NAMES}),
    )
    samples = {NAMES[0]: (NAMES[1], NAMES[0])}
    section = report.Section(NAMES[0], cells, NAMES, NAMES[0], charts.add_legend(figure), {"table": names}, samples)
    report.write([section], tmp_path)
    return tmp_path


def test_names_stay_text_in_the_page_and_its_pictures(written):
    page = Page(written / "report.html")
    assert page.texts["td"] == page.texts["li"] == NAMES == page.texts["text"][-3:]
    assert not page.texts.keys() & {"script", "img"}
    assert all(value.startswith("#") for name, value in page.attributes if name.endswith(("src", "href")))


def test_names_stay_text_in_markdown(written):
    markdown = pytest.importorskip("markdown")
    shown = markdown.markdown((written / "table.md").read_text("utf-8"), extensions=["tables"])
    assert set(re.findall(r"<(\w+)", shown)) == {"h2", "table", "thead", "tbody", "tr", "th", "td", "p"}
    assert [html.unescape(name) for name in re.findall(r"<tr>\s*<td>(.*?)</td>", shown)] == NAMES


def test_names_are_not_formulas_in_the_spreadsheet(written):
    with (written / "table.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [row["config"] for row in rows] == [NAMES[0], f"'{NAMES[1]}", NAMES[2], "'@a", "'-1+1", "'\t=1"]
    assert {row["gap"] for row in rows} == {"-0.5"}


def test_every_report_gives_the_verdicts_and_the_reasons_for_care(configs, started, capsys):
    command = ["compare", "a.yaml", "b.yaml", "--max_tokens", 32, "--seeds", 3, *FLAGS, "--sample_tokens", 0]
    run(*command, "--seeds", 1)
    stored = json.loads(Path("out/runs/a-seed0/result.json").read_text())

    def reports(finals, **more):
        for name, values in finals.items():
            for seed, bpb in enumerate(values):
                folder = Path(f"out/runs/{name}-seed{seed}")
                folder.mkdir(exist_ok=True)
                (folder / "metrics.csv").write_text(Path("out/runs/a-seed0/metrics.csv").read_text())
                results = {key: value for key, value in stored.items() if not key.startswith("code/")}
                (folder / "result.json").write_text(json.dumps(results | {"val/bpb": bpb} | more))
        capsys.readouterr()
        run(*command)
        texts = [
            capsys.readouterr().out,
            *(Path("out", name).read_text("utf-8") for name in ("table.md", "report.html")),
        ]
        return [" ".join(text.split()) for text in texts]

    for text in reports({"a": [2.5, 2.61, 2.7], "b": [2.0, 2.1, 2.2]}, **{"val/partial": True, "val/xz_bpb": 1.75}):
        assert "b is ahead of a by" in text and "2.1000 ± 0.1000 (partial)" in text and "No arm beats the xz" in text
    assert (table()["a"]["verdict"], float(table()["a"]["val/xz_bpb"])) == ("worse", 1.75)
    for text in reports({"a": [2.05, 2.08, 2.23], "b": [2.0, 2.1, 2.2]}, **{"val/partial": False}):
        assert re.search(r"b to a is within the noise. If it is real, about \d+ seeds", text)
        assert "(partial)" not in text and "No arm beats" not in text


def test_a_validation_between_two_speed_rows_gets_its_time_and_flops(tmp_path):
    rows = "step,train/tokens,perf/flops,perf/train_seconds,val/bpb\n1,100,1e6,1,\n2,200,,,3\n4,400,4e6,7,2\n"
    (tmp_path / "metrics.csv").write_text(rows)
    curve = scores.history(RunFolder(tmp_path)).dropna()
    assert curve[["val/bpb", *scores.AXES]].to_numpy().tolist() == [[3, 200, 2e6, 3], [2, 400, 4e6, 7]]
