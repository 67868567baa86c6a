"""The vendor's descriptions, as they are and with one key changed, against the generator's verdicts."""

import json
import re

import pytest

from helpers import published
from helpers.published import KNOWN, PUBLISHED


def inspected(cli, folder, name, description, status):
    cli("inspect", *published.write(name, folder, description), "--json", folder / "out.json", status=status)
    return json.loads((folder / "out.json").read_text())


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("name", PUBLISHED)
def test_verdict_cycles_and_options_are_the_generators(name, cli, tmp_path):
    known = PUBLISHED[name]
    result = inspected(cli, tmp_path, name, None, 0 if known["accepted"] else 1)
    assert result["totals"]["cycles"] == known["cycles"]
    assert [option for option in result["options"] if option != "--zero-sram"] == known["options"]


@pytest.mark.sampled(every=5)
@pytest.mark.parametrize(
    "edit", KNOWN["edits"], ids=lambda x: f"{x['description']} {x['layer']} {x['key']} {x['value']}"
)
def test_an_edit_gets_its_verdict_and_a_remedy_that_works(edit, cli, tmp_path):
    name, description = edit["description"], published.content(edit["description"])
    layers, value = description["layers"], edit["value"]
    layers[edit["layer"]][edit["key"]] = int(value, 16) if str(value).startswith("0x") else value
    result = inspected(cli, tmp_path, name, description, int(edit["wrong"]))
    if not edit["wrong"] or edit["key"] == "in_sequences":  # which no offset need mend
        return
    indices = {str(layer.get("name", index)): index for index, layer in enumerate(layers)}
    for fault in result["violations"]:
        assert fault["line"] and f"{name}:{fault['line']}: " in fault["message"]
        for key, text, label in re.findall(r"[Ss]et (\w+): (\w+)(?: in layer (\S+))?", fault["remedy"]):
            layers[indices[label or fault["layer"]]][key] = json.loads(text) if text.isalpha() else int(text, 0)
    inspected(cli, tmp_path, name, description, 0)
