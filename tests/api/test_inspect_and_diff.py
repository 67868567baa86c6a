"""`bittrue.inspect` and `bittrue.diff`, on files and on loaded models."""

import json
from pathlib import Path

import numpy as np
import pytest

import bittrue

from helpers.descriptions import DEMO_DESCRIPTION

CHECKPOINT = "quantized.pth.tar"


@pytest.fixture
def example(demo):
    Path("network.yaml").write_text(DEMO_DESCRIPTION)
    return np.load("inputs.npy")[:2]


def as_json(result):
    return json.loads(json.dumps(result.to_json()))


def without_first_relu():
    Path("wrong.yaml").write_text(DEMO_DESCRIPTION.replace("activate: ReLU", "activate: None", 1))
    return "wrong.yaml"


def test_inspect_gives_what_the_command_does(cli, demo, example):
    cli("inspect", *demo, "--json", "r.json")
    expected = json.loads(Path("r.json").read_text())
    assert as_json(bittrue.inspect("model.py", example, checkpoint=CHECKPOINT)) == expected
    assert as_json(bittrue.inspect(bittrue.load("model.py", CHECKPOINT, example), example)) == expected


def test_inspect_needs_no_checkpoint_and_is_false_for_what_does_not_fit(example):
    untrained = bittrue.inspect("model.py", example)
    assert untrained
    assert {layer.shift for layer in untrained.layers} == {None}
    too_much = bittrue.inspect("model.py", example, device="AI84")
    assert not too_much
    assert too_much.violations


def test_diff_is_true_only_for_the_models_own_description(example):
    same = bittrue.diff("model.py", example, "network.yaml", checkpoint=CHECKPOINT)
    assert same
    assert same.inputs > len(example)
    module = bittrue.load("model.py", CHECKPOINT, example)
    assert bittrue.diff(module, example, "network.yaml", inputs=example).inputs == len(example)
    other = bittrue.diff(module, example, without_first_relu(), description_checkpoint=CHECKPOINT)
    assert not other
    assert [(found.kind, found.fix) for found in other.differences] == [("activation", "Set activate: ReLU.")]
    assert other.first.layer.label == other.differences[0].layer


def test_diff_without_a_checkpoint_compares_the_structure(example):
    same = bittrue.diff("model.py", example, "network.yaml")
    assert same
    assert same.inputs == 0
    assert not bittrue.diff("model.py", example, without_first_relu())


def test_arguments_that_would_be_ignored_are_refused(example):
    module = bittrue.load("model.py", CHECKPOINT, example)
    with pytest.raises(bittrue.BittrueError, match="device= goes with a model that is named by its file"):
        bittrue.inspect(module, example, device="MAX78002")
    with pytest.raises(bittrue.BittrueError, match="checkpoint="):
        bittrue.inspect("model.py", CHECKPOINT)
    with pytest.raises(bittrue.BittrueError, match="no trained weights"):
        bittrue.diff("model.py", example, "network.yaml", description_checkpoint=CHECKPOINT)
    with pytest.raises(bittrue.BittrueError, match="inputs is empty"):
        bittrue.diff(module, example, "network.yaml", inputs=iter([]))
