"""What bittrue says of the operators and types that were not checked on other builds, and of uncertain kernels."""

import json

import numpy as np
import pytest

import bittrue
from bittrue.targets.tflite_micro.target import BUILDS

from helpers.common import DATA
from helpers.int8_files import Maker, single_operator
from helpers.more_operators import MoreMaker, seeded_file


def sum_in_int16():
    maker = MoreMaker(0, "int16")
    x = maker.given([1, 4])
    return maker.content(maker.add("ADD", [x, x], maker.same(x)))


UNCHECKED = {
    "UNPACK": lambda: seeded_file("UNPACK", "int8", 0),
    "ADD with int16": sum_in_int16,
    "MAX_POOL_2D on several images": lambda: seeded_file("MAX_POOL_2D", "int8", 0),
}


def saved(content, folder):
    (folder / "net.tflite").write_bytes(content)
    return folder / "net.tflite"


@pytest.mark.parametrize("form", UNCHECKED)
def test_loading_warns_on_every_device_but_the_default(form, tmp_path):
    path = saved(UNCHECKED[form](), tmp_path)
    bittrue.load(path)
    for device in BUILDS.keys() - {"tflite-micro"}:
        with pytest.warns(bittrue.BittrueWarning, match=f"not checked against the device {device}: .*{form}"):
            bittrue.load(path, device=device)


@pytest.mark.parametrize("form", UNCHECKED)
def test_inspect_lists_them_and_does_not_claim_that_there_are_no_hazards(form, cli, tmp_path):
    path = saved(UNCHECKED[form](), tmp_path)
    text = cli("inspect", path, "--json", tmp_path / "r.json", "--html", tmp_path / "r.html").out
    assert form in json.loads((tmp_path / "r.json").read_text())["unchecked"]
    for shown in (" ".join(text.split()), (tmp_path / "r.html").read_text()):
        assert "Not checked against" in shown
        assert form in shown
        assert "No hazards" not in shown


def test_a_golden_set_does_not_claim_that_other_devices_give_the_same(cli, tmp_path):
    path = saved(UNCHECKED["UNPACK"](), tmp_path)
    printed = cli("golden", "record", path, "--vectors", 2, "-o", tmp_path / "set").out
    assert printed.count("not checked") == len(BUILDS) - 1


def test_the_operators_that_were_run_on_the_builds_count_as_checked(tmp_path):
    stored = np.load(DATA / "int8-operators.npz")
    for key in (key for key in stored if key.endswith("-0/model")):
        assert bittrue.inspect(saved(stored[key].tobytes(), tmp_path)).unchecked == ()
    bittrue.load(saved(single_operator("ADD", 0), tmp_path), device="tflite-micro-2026-10")


def padded_blocks():
    maker = MoreMaker(0, "int8")
    return maker.content(maker.to_batch(maker.given([1, 3, 2]), [2], [[0, 1]]))


def elu_near_a_tie():
    maker = Maker(0)
    result = maker.tensor([1, 4], scale=-np.expm1(-1 / 64) / 100.5, zero=0)
    return maker.content(maker.add("ELU", [maker.input([1, 4], scale=1 / 64, zero=0)], result))


@pytest.mark.parametrize(
    ("make", "words"),
    [(padded_blocks, "never sets"), (lambda: seeded_file("DIV", "int8", 0), "x86-64"), (elu_near_a_tie, "C library")],
)
def test_a_kernel_whose_source_leaves_its_result_open_is_a_warning_and_a_hazard(make, words, tmp_path):
    path = saved(make(), tmp_path)
    with pytest.warns(bittrue.BittrueWarning, match=words):
        (hazard,) = bittrue.inspect(path).hazards
    assert words in hazard.cause
