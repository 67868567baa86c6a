"""One self-contained page, with no script and nothing to fetch."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from bittrue.simulator.compare.results import HISTOGRAM_REACH, Check, Comparison
from bittrue.simulator.reports import plots
from bittrue.simulator.reports.plots import tag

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
th:first-child, td:first-child { text-align: left }
tr.first { background: #cf222e22; font-weight: 600 }
figure { display: inline-block; vertical-align: bottom; margin: 1rem 2rem 1rem 0; max-width: 100% }
figcaption { font-size: 13px; opacity: .75 } svg { max-width: 100%; height: auto }
text { font-size: 11px; fill: currentColor } .axis { stroke: #888 } .ground { fill: #8882 } .mark { fill: var(--bad) }
.fault { fill: none; stroke: var(--bad); stroke-width: 2 }
.series0 { fill: #0072b2 } .series1 { fill: #e69f00 } .series2 { fill: #009e73 }
"""


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], marked: int | None = None) -> Element:
    body = [tag("tr", *(tag("td", cell) for cell in row), class_="first" * (i == marked)) for i, row in enumerate(rows)]
    return tag("table", tag("tr", *(tag("th", heading) for heading in headings)), *body)


def _check(check: Check) -> Element:
    first = check.first
    parts = [tag("summary", str(check), class_="good" if check else "bad"), *(tag("p", note) for note in check.notes)]
    if first is not None and first.positions is not None:
        parts.append(tag("div", plots.histogram(first.histogram, HISTOGRAM_REACH), *plots.maps(first.positions)))
    counts = [(x.name, x.kind, f"{x.compared:,}", f"{x.differing:,}", f"{x.largest:.10g}") for x in check.tensors]
    rows = [(*row, "the difference starts here" * (x is first)) for row, x in zip(counts, check.tensors)]
    marked = next((index for index, x in enumerate(check.tensors) if x is first), None)
    parts.append(table(["tensor", "kind", "compared", "differing", "largest difference", ""], rows, marked))
    return tag("details", *parts, **({} if check else {"open": ""}))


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
        yield tag("ul", *(tag("li", change.text, class_="bad" * change.fails) for change in result.changes))
    yield from map(_check, result.checks)
    yield from (tag("p", note) for note in result.notes)


def render(heading: str, results: Mapping[str, Comparison], more: Sequence[Element] = ()) -> bytes:
    policy = tag("meta", http_equiv="Content-Security-Policy", content="default-src 'none'; style-src 'unsafe-inline'")
    viewport = tag("meta", name="viewport", content="width=device-width, initial-scale=1")
    head = tag("head", tag("meta", charset="utf-8"), policy, viewport, tag("title", heading), tag("style", _STYLE))
    sections = (part for title, result in results.items() for part in _section(title, result))
    page = tag("html", head, tag("body", tag("h1", heading), *sections, *more), lang="en")
    return b"<!doctype html>\n" + ElementTree.tostring(page, "unicode", method="html").encode()
