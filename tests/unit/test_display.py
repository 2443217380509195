from __future__ import annotations

import time
from html.parser import HTMLParser

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from raykernels import display, tables
from raykernels.client.result import Result
from raykernels.errors import CellError
from raykernels.model import KernelInfo, LinkInfo, Report, State, Usage

HOSTILE = '</td><script>alert("$x$")</script>'
INFO = KernelInfo(
    id="1",
    name="train",
    namespace="vision",
    state=State.busy,
    resources={"CPU": 2, "memory": 2**32},
    reserved=True,
    node_id="abcdef0123456789",
    host="gpu-1",
    usage=Usage(1.234, 2**30),
    link=LinkInfo("head:9000", "zmq", 0.0123, 2**21, 2**20),
)


class Page(HTMLParser):
    """What a browser would find in some HTML."""

    def __init__(self, html: str) -> None:
        super().__init__()
        self.tags: list[str] = []
        self.attributes: set[str] = set()
        self.texts: list[str] = []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attrs}

    def handle_data(self, data):
        self.texts.append(data)


def result(*outputs, ok=True):
    return Result(HOSTILE, list(outputs), None if ok else CellError("E", "v", []), 3)


def test_a_kernel_shows_its_node_grant_and_use():
    info = replace(INFO, created=time.time() - 5400)
    for text in ("\n".join(Page(display.info_html(info)).texts), display.info_text(info)):
        for fact in ("gpu-1 (abcdef01)", "CPU=2, memory=4 GiB", "CPU=1.23, memory=1 GiB", "1h30m", "12.3 ms", "busy"):
            assert fact in text
        assert "borrowed" not in text and "None" not in text
    assert "(borrowed)" in display.info_text(replace(INFO, reserved=False))
    asleep = display.info_text(replace(INFO, reserved=False, state=State.hibernated))
    assert "borrowed" not in asleep and "Use" not in asleep


def test_a_listing_lines_up_in_any_script():
    lines = display.listing_text([INFO, replace(INFO, name="訓練訓練", owner="a\x1b[2J\nb")]).splitlines()
    assert len(lines) == 3 and "\x1b" not in lines[2]
    assert lines[0].index("NAMESPACE") == lines[1].index("vision") == lines[2].index("vision") + 4
    assert display.listing_text([]) == "No kernels." and Page(display.listing_html([])).texts == ["No kernels."]


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.sampled_from([*"<>&\"' /=;#", "script", "&lt;", "<!--", "é"]), min_size=1).map("".join))
def test_a_table_shows_any_text_as_it_is(text):
    page = Page(tables.table_html(text, [text], [[text]]))
    assert page.texts == [text] * 3 and page.tags == ["div", "div", "table", "tr", "th", "tr", "td"]


def test_nothing_that_users_or_kernels_wrote_becomes_markup():
    info = replace(INFO, name=HOSTILE, reason=HOSTILE, owner=HOSTILE, resources={HOSTILE: 1})
    outputs = result(
        {"output_type": "stream", "name": "stdout", "text": HOSTILE},
        {"output_type": "display_data", "data": {"text/html": HOSTILE, "text/plain": HOSTILE}},
        {"output_type": "display_data", "data": {"image/png": '" onerror="alert(1)'}},
        {"output_type": "error", "ename": "E", "evalue": HOSTILE, "traceback": []},
    )
    for html in (
        display.info_html(info),
        display.listing_html([info]),
        display.report_html(Report(skipped={HOSTILE: HOSTILE})),
        display.result_html(outputs),
        display.progress_html(HOSTILE, 1, 2),
    ):
        page = Page(html)
        assert "script" not in page.tags and "onerror" not in page.attributes and HOSTILE in "".join(page.texts)


def test_a_result_drops_terminal_colours_and_the_middle_of_a_flood():
    failed = {"output_type": "error", "ename": "E", "evalue": "v", "traceback": ["\x1b[0;31mE\x1b[0m: v"]}
    flood = {"output_type": "stream", "name": "stdout", "text": "first" + "x" * 10**6 + "last"}
    title, _, printed, traceback = Page(display.result_html(result(flood, failed, ok=False))).texts
    assert (title, traceback) == ("Cell 3 failed", "E: v")
    assert printed.startswith("first") and printed.endswith("last") and "980,009 more characters" in printed
    bar = {"output_type": "stream", "name": "stderr", "text": "\r 1%\r100%\r\ndone"}
    assert display.result_text(result(bar)) == f"Cell 3 finished\n>>> {HOSTILE}\n100%\ndone\n"


def test_a_report_says_what_was_kept_and_what_was_not():
    assert display.report_text(Report()) == "Done in place: every variable is kept."
    assert display.report_text(Report(("a",), {}, 2048)) == "Saved 1 variable (2 KiB)."
    moved = display.report_text(Report(("a", "b"), {"lock": "it cannot be pickled"}, 10, moved=True))
    assert moved == "Moved with 2 variables (10 B).\nNOT KEPT  WHY\nlock      it cannot be pickled"


def test_an_output_without_text_is_named_by_its_types():
    outputs = [{"output_type": "display_data", "data": data} for data in ({"text/html": "<b>"}, {"text/plain": ""}, {})]
    assert list(map(display.output_text, outputs)) == ["<text/html>", "", ""]
