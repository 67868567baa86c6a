"""JUnit XML: a suite for each comparison, and a case for each thing compared."""

import re
from collections.abc import Mapping
from xml.etree import ElementTree

from bittrue.simulator.compare.results import Comparison

_NOT_XML = re.compile("[^\t\n\x20-\x7e\xa0-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
_COUNTED = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def visible(text: object) -> str:
    """With the characters that XML and HTML cannot hold spelt out."""
    return _NOT_XML.sub(lambda found: ascii(found[0])[1:-1], str(text))


def _cases(result: Comparison, is_skipping_an_error: bool) -> list[tuple[str, str | None, str]]:
    """The name, the kind of trouble, and the details."""
    if result.error:
        return [("could not check", "error", result.error)]
    cases = []
    for check in result.checks:
        details = "\n".join([str(check), *(str(x) for x in check.tensors if x.differing), *check.notes])
        trouble = "failure" if check.differs else "error"
        cases.append((check.name, None if check else trouble, details))
    if result.skipped:
        cases.append(("the model", "error" if is_skipping_an_error else "skipped", result.skipped))
    if result.changes:
        failing = any(change.fails for change in result.changes)
        cases.append(
            ("changes since the recording", "failure" if failing else None, "\n".join(x.text for x in result.changes))
        )
    return cases


def render(results: Mapping[str, Comparison]) -> bytes:
    root = ElementTree.Element("testsuites", name="bittrue")
    all_are_skipped = all(result.skipped for result in results.values())
    for title, result in results.items():
        suite = ElementTree.SubElement(root, "testsuite", name=visible(title))
        for name, trouble, details in _cases(result, all_are_skipped):
            case = ElementTree.SubElement(suite, "testcase", classname=visible(title), name=visible(name))
            summary = {"message": visible(details.partition("\n")[0])} if trouble else {}
            ElementTree.SubElement(case, trouble or "system-out", summary).text = visible(details)
    for group in (root, *root):
        for attribute, tag in _COUNTED.items():
            group.set(attribute, str(len(list(group.iter(tag)))))
    ElementTree.indent(root)
    return ElementTree.tostring(root, "utf-8", xml_declaration=True)
