"""Comparisons as one self-contained page, with no script and nothing to fetch."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from bittrue.simulator.compare.results import HISTOGRAM_REACH, Check, Comparison
from bittrue.simulator.reports import plots
from bittrue.simulator.reports.markup import tag

_STYLE = """
:root { color-scheme: light dark; --good: #1a7f37; --bad: #cf222e; --line: #8884 }
@media (prefers-color-scheme: dark) { :root { --good: #56d364; --bad: #ff7b72 } }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h2 { border-bottom: 1px solid var(--line); margin-top: 2.5rem }
h2, p, li, td, summary { overflow-wrap: anywhere }
.good { color: var(--good) } .bad { color: var(--bad) }
details { margin: .8rem 0 } summary { cursor: pointer; font-weight: 600 }
table { border-collapse: collapse; margin: .8rem 0; font-variant-numeric: tabular-nums }
th, td { padding: .15rem .8rem; text-align: right; border-bottom: 1px solid var(--line) }
th:first-child, td:first-child, .prose th, .prose td { text-align: left }
tr.first { background: #cf222e22; font-weight: 600 }
figure { display: inline-block; vertical-align: bottom; margin: 1rem 2rem 1rem 0; max-width: 100% }
figcaption { font-size: 13px; opacity: .75 } svg { max-width: 100%; height: auto }
text { font-size: 11px; fill: currentColor } .axis { stroke: #888 } .ground { fill: #8882 } .mark { fill: var(--bad) }
.fault { fill: none; stroke: var(--bad); stroke-width: 2 }
.series0 { fill: #0072b2 } .series1 { fill: #e69f00 } .series2 { fill: #009e73 }
"""


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], marked: int | None = None) -> Element:
    """`marked` is the index of a row to highlight."""
    element = tag("table", tag("tr", *(tag("th", heading) for heading in headings)))
    for index, row in enumerate(rows):
        cells = [tag("td", cell) for cell in row]
        element.append(tag("tr", *cells, class_="first" if index == marked else ""))
    return element


def _tensor_table(check: Check) -> Element:
    first = check.first
    rows = []
    marked = None
    for index, tensor in enumerate(check.tensors):
        remark = ""
        if tensor is first:
            remark = "the difference starts here"
            marked = index
        counts = (f"{tensor.compared:,}", f"{tensor.differing:,}", f"{tensor.largest:.10g}")
        rows.append((tensor.name, tensor.kind, *counts, remark))
    return table(["tensor", "kind", "compared", "differing", "largest difference", ""], rows, marked)


def _check_details(check: Check) -> Element:
    """A block that can be folded. It starts unfolded if the check failed."""
    details = tag("details", tag("summary", str(check), class_="good" if check else "bad"))
    if not check:
        details.set("open", "")
    details.extend([tag("p", note) for note in check.notes])
    first = check.first
    if first is not None and first.positions is not None:
        details.append(tag("div", plots.histogram(first.histogram, HISTOGRAM_REACH), *plots.maps(first.positions)))
    details.append(_tensor_table(check))
    return details


def _section(title: str, result: Comparison) -> Iterator[Element]:
    yield tag("h2", title)
    if result.error:
        yield tag("p", f"Could not check: {result.error}", class_="bad")
        return
    if result:
        yield tag("p", f"Equal, on {result.count:,} inputs.", class_="good")
    elif result.differs:
        yield tag("p", f"Not equal, on {result.count:,} inputs.", class_="bad")
    elif not result.is_only_skipped:
        yield tag("p", "Could not check everything.", class_="bad")
    if result.skipped:
        yield tag("p", result.skipped)
    if result.changes:
        yield tag("p", "Since the recording:")
        items = [tag("li", change.text, class_="bad" if change.fails else "") for change in result.changes]
        yield tag("ul", *items)
    for check in result.checks:
        yield _check_details(check)
    for note in result.notes:
        yield tag("p", note)


def page(heading: str, content: Iterable[Element]) -> bytes:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content="default-src 'none'; style-src 'unsafe-inline'"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", heading),
        tag("style", _STYLE),
    )
    body = tag("body", tag("h1", heading), *content)
    text = ElementTree.tostring(tag("html", head, body, lang="en"), "unicode", method="html")
    return b"<!doctype html>\n" + text.encode()


def render(heading: str, results: Mapping[str, Comparison], more: Sequence[Element] = ()) -> bytes:
    """A section for each result, under its title. `more` follows those."""
    sections = [element for title, result in results.items() for element in _section(title, result)]
    return page(heading, [*sections, *more])
