"""Operators' versions: no lower than TensorFlow's own converter gives, and no higher than the runtime takes."""

import pytest

import bittrue
from bittrue import ai8x
from bittrue.exporter.tflite import writer
from bittrue.layers.capture.captured import capture

from helpers.common import SHARED, Net, known_layer, needs_shared, noise, use
from helpers.export_cases import interpreted
from helpers.litert import assert_exact_on_every_kernel_set, packed, run_tflite, schema, unpacked

KINDS = {number: name for name, number in vars(schema.BuiltinOperator).items()}


def versions(content):
    """The kind and the version of each operator, in order."""
    file = unpacked(content)
    codes = [file.operatorCodes[op.opcodeIndex] for op in file.subgraphs[0].operators]
    return [(KINDS[max(code.builtinCode, code.deprecatedBuiltinCode)], code.version) for code in codes]


@needs_shared
@pytest.mark.parametrize("name", ["ad01", "kws", "micro_speech", "mobilenet_v2", "person_detect", "resnet8", "vww"])
def test_no_operator_claims_less_than_tensorflow_gave_it(name):
    path = SHARED / "int8" / f"{name}.tflite"
    theirs = versions(path.read_bytes())
    ours = versions(writer.build(bittrue.load(path).graph))
    assert [kind for kind, _ in ours] == [kind for kind, _ in theirs]
    assert [(kind, version) for (kind, version), (_, needed) in zip(ours, theirs) if version < needed] == []


def permuted(*order):
    use()
    model = Net(lambda s, x: s.pool(x).reshape(len(x), *[2] * len(order), -1).permute(0, len(order) + 1, *order))
    model.pool = ai8x.MaxPool2d(1)
    return interpreted(model, noise(2, 1, 8, 8))


def difference_of_three():
    use()
    return interpreted(Net(lambda s, x: s.sub(x, x, x), sub=ai8x.Sub()), noise(2, 1, 4, 4))


def scaled_past_float32():
    layer, (x,), _ = known_layer("large-sum-316")
    layer.final_scale.data.fill_(-2)
    return interpreted(layer, x)


@pytest.mark.parametrize(
    ("make", "written"),
    [
        (lambda: permuted(3, 2, 1), {("TRANSPOSE", 4)}),
        (lambda: permuted(4, 3, 2, 1), {("TRANSPOSE", 6)}),
        (difference_of_three, {("QUANTIZE", 2), ("SUB", 5)}),
        (scaled_past_float32, {("CAST", 5)}),
    ],
)
def test_the_higher_versions_are_written_and_run(make, written):
    model, inputs, expected = make()
    content = writer.build(capture(model, [x.shape[1:] for x in inputs]).graph)
    assert written <= set(versions(content))
    assert_exact_on_every_kernel_set(content, inputs, expected)

    # The runtime does look at versions, so its running the file shows that it knows these.
    too_new = unpacked(content)
    for code in too_new.operatorCodes:
        code.version += 50
    with pytest.raises(ValueError, match="version"):
        run_tflite(packed(too_new), inputs)
