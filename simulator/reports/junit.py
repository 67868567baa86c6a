"""JUnit XML: a suite for each comparison, and a case for each thing compared."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal
from xml.etree import ElementTree

from bittrue.simulator.compare.results import Check, Comparison
from bittrue.simulator.reports.markup import visible

# For each attribute of a suite, the element that it counts.
_COUNTS = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


@dataclass(frozen=True)
class _Case:
    name: str
    outcome: Literal["passed", "failure", "error", "skipped"]  # apart from the first, JUnit's name for it
    details: str


def _case_of_check(check: Check) -> _Case:
    differing_tensors = [str(tensor) for tensor in check.tensors if tensor.differing]
    details = "\n".join([str(check), *differing_tensors, *check.notes])
    if check:
        return _Case(check.name, "passed", details)
    return _Case(check.name, "failure" if check.differs else "error", details)


def _cases(result: Comparison, is_skipping_an_error: bool) -> list[_Case]:
    if result.error:
        return [_Case("could not check", "error", result.error)]
    cases = [_case_of_check(check) for check in result.checks]
    if result.skipped:
        cases.append(_Case("the model", "error" if is_skipping_an_error else "skipped", result.skipped))
    if result.changes:
        fails = any(change.fails for change in result.changes)
        details = "\n".join(change.text for change in result.changes)
        cases.append(_Case("changes since the recording", "failure" if fails else "passed", details))
    return cases


def _add_case(suite: ElementTree.Element, title: str, case: _Case) -> None:
    element = ElementTree.SubElement(suite, "testcase", classname=visible(title), name=visible(case.name))
    if case.outcome == "passed":
        body = ElementTree.SubElement(element, "system-out")
    else:
        first_line = case.details.partition("\n")[0]
        body = ElementTree.SubElement(element, case.outcome, message=visible(first_line))
    body.text = visible(case.details)


def render(results: Mapping[str, Comparison]) -> bytes:
    """`results` are by their titles. If the model was skipped in every one, nothing was checked, which is an error."""
    root = ElementTree.Element("testsuites", name="bittrue")
    all_are_skipped = all(result.skipped for result in results.values())
    for title, result in results.items():
        suite = ElementTree.SubElement(root, "testsuite", name=visible(title))
        for case in _cases(result, is_skipping_an_error=all_are_skipped):
            _add_case(suite, title, case)
    for group in (root, *root):
        for attribute, counted in _COUNTS.items():
            group.set(attribute, str(len(list(group.iter(counted)))))
    ElementTree.indent(root)
    return ElementTree.tostring(root, "utf-8", xml_declaration=True)
