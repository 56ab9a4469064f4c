import base64
import io
import math
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
from PIL import Image

from vlp.report import Example, write_report
from vlp.report.charts import MOST_POINTS, draw_charts

NOTHING = {"title": "A run", "facts": {}, "history": [], "scores": {}, "intervals": {}, "galleries": {}}


class Page(HTMLParser):
    """A written report, as a browser would take it apart."""

    def __init__(self, folder, **parts):
        super().__init__()
        self.elements, self.text = [], ""
        write_report(folder / "report.html", **NOTHING | parts)
        self.source = (folder / "report.html").read_text(encoding="utf-8")
        self.feed(self.source)
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        if self.lasttag != "style":
            self.text += data

    def all(self, wanted):
        return [attributes for tag, attributes in self.elements if tag == wanted]


def test_a_run_with_no_results_has_no_empty_sections(tmp_path):
    page = Page(tmp_path, facts={"preset": "tiny"}, scores={"val": {}}, galleries={"Best": []})
    assert "tiny" in page.text
    assert not page.all("section")


def test_users_text_stays_text(tmp_path):
    text = '"><script>x</script> &amp; {{ 7 * 7 }} é'
    example = Example(text, [Image.new("RGB", (8, 8))], text, [text], question=text)
    page = Page(tmp_path, title=text, facts={text: text}, scores={text: {text: 1.0}}, galleries={text: [example]})
    assert not page.all("script")
    assert page.text.count(text) == 11
    assert page.all("img")[0]["alt"] == text


def test_a_file_name_that_is_not_unicode_is_still_shown(tmp_path):
    assert "caf?.jpg" in Page(tmp_path, galleries={"Best": [Example("caf\udce9.jpg", [], "", [])]}).text


def test_pictures_are_small_and_inside_the_page(tmp_path):
    photo = Image.new("RGBA", (1440, 720), "red")
    examples = [Example(name, [photo] * count, "red", []) for name, count in [("image", 1), ("clip", 3), ("npy", 0)]]
    page = Page(tmp_path, galleries={"Random": examples})
    pictures = [Image.open(io.BytesIO(base64.b64decode(img["src"].split(",")[1]))) for img in page.all("img")]
    assert [picture.size for picture in pictures] == [(360, 180)] + [(200, 100)] * 3
    assert photo.size == (1440, 720)
    addresses = [attributes[key] for _, attributes in page.elements for key in ("src", "href") if key in attributes]
    assert all(address.startswith("data:") for address in addresses)
    assert "url(" not in page.source


def test_every_score_is_shown_with_its_split_and_interval(tmp_path):
    by_type = {f"type_{n}": 20.0 + n for n in range(30)}
    scores = {"val": by_type | {"accuracy": 61.23, "accuracy_with_wrong_image": math.nan}, "test": {"accuracy": 60.0}}
    text = Page(tmp_path, scores=scores, intervals={"val": {"accuracy": (59.0, 63.5)}}).text
    assert "Scores Accuracy Test 60.0 Validation 61.2 59.0 to 63.5 Accuracy with the wrong image Validation –" in text
    assert "Type 29 – 49.0" in text


def test_repeated_answers_are_counted_and_a_score_of_zero_is_shown(tmp_path):
    example = Example("1.jpg", [], "blue", ["red", "pink", "red"], score=0.0, question="What colour?")
    assert (
        "What colour? blue References red × 2 pink 1.jpg Score 0.00" in Page(tmp_path, galleries={"A": [example]}).text
    )


def test_curves_lie_where_the_axes_say():
    [chart] = draw_charts([{"step": 0, "loss": 4.0}, {"step": 1000, "loss": 2.0, "val_loss": 3.0, "other": 1.0}])
    x, y = ({text: place for place, text in axis.labels()} for axis in (chart.x, chart.y))
    training, validation = chart.curves
    assert training.points == [(x["0"], y["4"]), (x["1k"], y["2"])]
    assert validation.points == [(x["1k"], y["3"])]
    assert y["4"] < y["2"]  # SVG counts from the top


@pytest.mark.parametrize(
    "values", [[0.0], [2.5], [3e-4, 3e-4], [0, 4e-4], [-3.0, 1e30], [1.0, 1.0002], [1.0, None, math.nan, math.inf, 2.0]]
)
def test_awkward_values_stay_inside_readable_axes(values):
    [chart] = draw_charts([{"step": n + 1, "loss": value} for n, value in enumerate(values)])
    labels = [text for _, text in chart.y.labels()]
    assert 2 <= len(labels) == len(set(labels)) <= 7
    assert max(map(len, labels)) <= 7
    assert all(0 <= y <= 100 for _, y in chart.curves[0].points)


def test_one_point_is_visible_and_no_point_gets_no_chart(tmp_path):
    page = Page(tmp_path, history=[{"step": 1, "loss": 2.0, "reward": math.nan}])
    assert (len(page.all("figure")), len(page.all("circle"))) == (1, 1)


def test_a_long_history_is_thinned_but_keeps_its_spike():
    [chart] = draw_charts([{"step": n, "loss": 10.0 if n == 54_321 else 1.0} for n in range(100_000)])
    [curve] = chart.curves
    assert len(curve.points) == MOST_POINTS
    assert min(y for _, y in curve.spread) == chart.y.place(10.0)


def test_a_failed_write_leaves_the_old_report(tmp_path, monkeypatch):
    def fill_the_disk(path, content):
        path.write_text(content[:20].decode())
        raise OSError("No space left on device")

    old = Page(tmp_path).source
    assert [path.name for path in tmp_path.iterdir()] == ["report.html"]
    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        Page(tmp_path, title="A newer run")
    assert (tmp_path / "report.html").read_text(encoding="utf-8") == old


def test_reports_frames_and_features_need_no_torch():
    code = "import sys, vlp.report, vlp.data.media.video, vlp.data.media.features; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
