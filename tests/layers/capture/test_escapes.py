"""Model code that may take another path for another batch is never called exact, and harmless code still is."""

import copy
import math
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import bittrue
from bittrue import ai8x

from helpers.common import Net, assert_same, bits, forward, noise, randomize, run_onnx, small_net, use

X = noise(37, 3, 4, 6)
X[0, 0, 0, 0] = 77
LIMIT = 16


def scripted(source):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return torch.jit.CompilationUnit(f"def f(x):\n    return {source}\n").f


def through_a_constant(x):
    scratch = torch.zeros(len(x), 3, 4, 6)
    scratch[:, :].copy_(x)
    return bool(scratch.any())


def raises_for_zeros(x):
    try:
        torch.linalg.inv(x[:, 0, :, :4])
    except RuntimeError:
        return False
    return True


# Each is false for two inputs of zeros, and true for X.
CONDITIONS = {
    "in": (lambda x: 77 in x, "__contains__"),
    "nonzero": (lambda x: len((x > 0).nonzero()) > 0, "nonzero"),
    "mask": (lambda x: x[x > 0].numel() > 100, "__getitem__"),
    "is_nonzero": (lambda x: torch.is_nonzero(x[0, 0, 0, 0]), "is_nonzero"),
    "complex": (lambda x: complex(x[0, 0, 0, 0]) != 0, "__complex__"),
    "text": (lambda x: "77" in f"{x[0, 0, 0, 0]}", "__format__"),
    "unique": (lambda x: x.unique().shape[0] > 1, "unique"),
    "where": (lambda x: torch.where(x > 0)[0].size(0) > 0, "where"),
    "masked_select, later": (lambda x: (x.masked_select(x > 0) + 1).numel() > 0, "masked_select"),
    "pieces": (lambda x: len(x[x > 0].split(5)) > 1, "__getitem__"),
    "a tensor in a slice": (lambda x: len(torch.ones(200)[: x[0, 0, 0, 0].long()]) > 0, "__getitem__|__index__"),
    "repeats": (lambda x: len(x[0, 0, 0].abs().long().repeat_interleave(x[0, 0, 0].abs().long())) > 0, "repeat_inter"),
    "storage": (lambda x: any(x[0].clone().untyped_storage().tolist()), "untyped_storage|select"),
    "dlpack": (lambda x: np.from_dlpack(x).any(), "dlpack"),
    "TorchScript": (lambda x: bool(scripted("x.abs().sum() > 0")(x)), "abs.*cannot be followed"),
    "a written constant": (through_a_constant, "__bool__"),
    "an exception": (raises_for_zeros, "inv"),
    "len": (lambda x: len(x) > 16, "batch size"),
    "size": (lambda x: x.size(0) == 37, "batch size"),
    "a global": (lambda x: x.shape[0] > LIMIT, "batch size"),
    "numel": (lambda x: x.numel() >= 37 * 72, "batch size"),
    "a remainder": (lambda x: not len(x) % 37, "batch size"),
    "a set": (lambda x: len(x) in {37, 38}, "batch size"),
    "min": (lambda x: min(len(x), 20) == 20, "batch size"),
    "int": (lambda x: int(x.shape[0]) == 37, "batch size"),
    "merged axes": (lambda x: x.view(-1, 6).shape[0] == 37 * 12, "batch size"),
    "a product": (lambda x: math.prod(x.shape) == 37 * 72, "batch size"),
    "NumPy": (lambda x: np.prod(x.shape) > 1000, "batch size"),
    "a constant's size": (lambda x: len(torch.ones(len(x))) == 37, "batch size"),
    "a constant's value": (lambda x: torch.tensor(len(x)) == 37, "batch size"),
}


def two_layers(function):
    use()
    return randomize(Net(function, a=ai8x.Conv2d(3, 3, 1, **bits()), b=ai8x.Conv2d(3, 3, 1, **bits())))


def require_refusal(model, words, tmp_path):
    """Each exact form refuses by name, and the default engine gives what the module does."""
    for mode in ("full", "integer"):
        with pytest.raises(bittrue.BittrueError, match=words):
            bittrue.export(model, X[:2], tmp_path / "net.onnx", mode)
    with pytest.raises(bittrue.BittrueError, match=words):
        bittrue.compare(model, X)
    with pytest.warns(bittrue.BittrueWarning, match=words):
        assert_same(bittrue.Simulator(model, X[:2]).run(X), forward(model, X))


@pytest.mark.parametrize("name", CONDITIONS)
def test_a_branch_is_refused_by_name(name, tmp_path):
    condition, words = CONDITIONS[name]
    assert condition(torch.tensor(X).float())
    assert not condition(torch.zeros(2, 3, 4, 6))
    require_refusal(two_layers(lambda self, x: self.a(x) if condition(x) else self.b(x)), words, tmp_path)
    assert "len" not in globals()


def test_a_random_branch_is_refused():
    model = two_layers(lambda self, x: self.a(x) if torch.rand(1) < 1e-9 else self.b(x))
    with pytest.raises(bittrue.BittrueError, match="reads a tensor's values"):
        bittrue.Simulator(model, X, "numpy")


def test_state_that_is_kept_between_calls_is_refused():
    def function(self, x):
        window = self.history[: len(x)]
        window[..., :-1] = window[..., 1:].clone()
        window[..., -1:] = self.a(x)[..., -1:]
        return self.b(window)

    model = two_layers(function)
    model.history = torch.zeros(64, 3, 4, 6)
    with pytest.raises(bittrue.BittrueError, match="Net.forward"):
        bittrue.Simulator(model, X, "numpy")


def assigned_through_a_view(y):
    out = torch.zeros(y.shape)
    out[:, 1:].copy_(y[:, :2])
    return out


def first_sixteen(y):
    out = torch.zeros_like(y)
    out[:16] = y[:16]
    return out


GLUE = {
    "out=data": lambda y: (torch.clamp(y, 0, 50, out=y.data), y)[1],
    "out=a view": lambda y: (torch.neg(y[:, 1], out=y[:, 0]), y)[1],
    "foreach": lambda y: (torch._foreach_neg_([y.data]), y)[1],
    "a constant's view": assigned_through_a_view,
    "a slice of the batch": lambda y: y[:16],
    "part of the batch assigned": first_sixteen,
    "a roll of the batch": lambda y: y.roll(6, 0),
    "the first piece": lambda y: y.split(16)[0],
    "a narrow result": lambda y: torch.cat((y,), 1, out=torch.empty(y.shape, dtype=torch.float16)).float(),
}


@pytest.mark.filterwarnings("ignore::bittrue.BittrueWarning")
@pytest.mark.parametrize("last", [False, True], ids=["between layers", "after them"])
@pytest.mark.parametrize("name", GLUE)
def test_every_engine_gives_the_modules_values_or_refuses(name, last):
    model = two_layers(lambda self, x: GLUE[name](self.a(x)) if last else self.b(GLUE[name](self.a(x))))
    assert_same(bittrue.Simulator(model, X[:2]).run(X), forward(model, X))
    if not last:
        with pytest.raises(bittrue.BittrueError, match="forward"):
            bittrue.Simulator(model, X[:2], "numpy")


def checked(y):
    assert (
        y.ndim == 4 and len(y) > 0 and y.shape == y.clone().shape and y.size(0) == len(y) and y.dtype == torch.float32
    )
    return y.view(len(y), -1, 4, 6) if y.shape[1] == 3 else y


HARMLESS = {
    "assertions": checked,
    "int": lambda y: y.view(int(y.size(0)), 3, 4, 6),
    "unpacked": lambda y: y.view(*y.shape[:2], -1).view(y.shape),
    "features": lambda y: y.view(-1, y.numel() // len(y)).view(y.numel() // 72, 3, 4, 6),
    "sliced by its size": lambda y: y[: len(y), ..., :],
    "out=itself": lambda y: torch.clamp(y, 0, 50, out=y),
    "there and back": lambda y: y.double().float(),
    "printed": lambda y: (f"{y.shape} {len(y)}", y)[1],
}


@pytest.mark.parametrize("name", HARMLESS)
def test_harmless_uses_of_shapes_stay_exact(name, tmp_path):
    def function(self, x):
        self.kept = self.a(x)
        return self.b(HARMLESS[name](self.kept))

    model = two_layers(function)
    result = bittrue.export(model, X[:1], tmp_path / "net.onnx", "integer")
    assert result.exactness == "exact"
    assert_same(run_onnx(result.path, X), forward(model, X))


@pytest.mark.parametrize(
    "tail",
    [lambda y: y.topk(2)[1].view(y.exp().shape[0], -1), lambda y: y[y > 0], lambda y: y - y.mean(0)],
    ids=["a shape that torch knows", "a shape that Python never reads", "across the batch"],
)
def test_a_tail_is_the_hosts_in_every_engine(tail):
    model, x = small_net(tail), noise(3000, 3, 8, 8)
    for engine in ("onnxruntime", "numpy", "torch"):
        assert_same(bittrue.Simulator(model, x[:1], engine).run(x), forward(model, x))


@pytest.mark.parametrize(
    "cast", [torch.Tensor.float, lambda y: y.to(torch.float32), lambda y: y.type_as(torch.ones(1))]
)
def test_a_cast_that_rounds_a_wide_output_is_no_copy(cast):
    use()
    model = Net(lambda self, x: cast(self.fc(x)), fc=ai8x.Linear(2048, 1, wide=True, **bits()))
    model.fc.op.weight.data.fill_(127)
    x = np.full((1, 2048), 127)
    x[0, 0] = 126
    rounded = int(np.float32(127 * (127 * 2048 - 1)))
    assert rounded != 127 * (127 * 2048 - 1)
    for engine in ("onnxruntime", "numpy", "torch"):
        assert bittrue.Simulator(model, x, engine).run(x)[0].item() == rounded


@pytest.fixture
def default_dtype():
    yield torch.set_default_dtype
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_types_change_no_integer(dtype, default_dtype, demo, tmp_path):
    x, state = noise(4, 3, 8, 8), small_net().state_dict()
    state["fc.op.bias"].fill_(16383)  # rounded to 16384, it would gain a step
    model = small_net()
    model.load_state_dict(state)
    expected, images = forward(model, x), np.load("inputs.npy")
    scores = forward(bittrue.load("model.py", "quantized.pth.tar", images), images)
    assert_same(bittrue.Simulator(copy.deepcopy(model).to(dtype), x).run(x), expected)
    default_dtype(dtype)
    model = small_net()
    model.load_state_dict(state)
    for mode in ("full", "integer"):
        assert_same(run_onnx(bittrue.export(model, x, tmp_path / "net.onnx", mode).path, x), expected)
    assert_same(bittrue.Simulator(bittrue.load("model.py", "quantized.pth.tar", images), images).run(images), scores)
    with pytest.warns(bittrue.BittrueWarning, match="quantized on the way in"):
        assert_same(forward(bittrue.load("model.py", "trained.pth.tar", images), images), scores)


def test_a_narrow_model_in_training_is_refused():
    use(simulate=False)
    model = nn.Sequential(ai8x.Conv2d(3, 3, 1, **bits())).bfloat16()
    with pytest.raises(bittrue.BittrueError, match=r"0: .*bfloat16.*model.float\(\)"):
        bittrue.Simulator(model, X)
    assert bittrue.compare(model.float(), X)


def test_a_tail_whose_shape_depends_on_values_is_unproven(tmp_path):
    model, x = small_net(lambda y: y[y > 0]), noise(3, 3, 8, 8)
    with pytest.warns(bittrue.BittrueWarning, match="__getitem__.*unproven"):
        assert bittrue.export(model, x, tmp_path / "net.onnx").exactness == "unproven"
