"""Quantizer, lower and sequential_lower. Expected values come from torch's own round, on formats that do not clamp."""

import copy
import pickle
from collections import OrderedDict, namedtuple

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.hooks import RemovableHandle

from bittrue import precision
from bittrue.files.errors import InputError, UnsupportedError
from bittrue.precision import BlockFloatingPoint, FixedPoint, FloatingPoint, Quantizer, lower, sequential_lower

both = pytest.mark.parametrize("how", [lower, sequential_lower])
NEAREST = {"forward_rounding": "nearest", "backward_rounding": "nearest"}
COARSE, FINE = FixedPoint(16, 1), FixedPoint(16, 5)


def coarse(x):
    return (x * 2).round() / 2


def fine(x):
    return (x * 32).round() / 32


def gradient(function, x, upstream):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(function(x), x, upstream)[0]


def test_public_names():
    assert sorted(precision.__all__) == [
        *["BlockFloatingPoint", "FixedPoint", "FloatingPoint", "Quantizer", "block_quantize"],
        *["fixed_point_quantize", "float_quantize", "lower", "sequential_lower"],
    ]


@pytest.mark.parametrize("forward, on_values", [(None, torch.clone), (COARSE, coarse)])
@pytest.mark.parametrize("backward, on_gradients", [(None, torch.clone), (FINE, fine)])
@pytest.mark.parametrize("shape", [(), (40,), (3, 50_000)])
def test_each_direction_and_an_in_place_relu(forward, on_values, backward, on_gradients, shape):
    model = nn.Sequential(Quantizer(forward, backward, **NEAREST), nn.ReLU(inplace=True))
    x, upstream = torch.randn(shape), torch.randn(shape)
    before = x.clone(), upstream.clone()
    assert torch.equal(model(x), on_values(before[0]).relu())
    assert torch.equal(gradient(model, x, upstream), on_gradients(upstream * (on_values(x) > 0)))
    assert torch.equal(x, before[0]) and torch.equal(upstream, before[1])


def test_the_two_roundings_are_separate():
    quantizer, x = Quantizer(COARSE, COARSE, forward_rounding="nearest"), torch.full((10_000,), 0.1)
    assert quantizer(x).unique().tolist() == [0]
    drawn = gradient(quantizer, x, x)
    assert drawn.unique().tolist() == [0, 0.5]
    assert abs(drawn.mean() - 0.1) < 0.009  # 4.5 standard deviations


def test_the_functions_pass_gradients_straight_through():
    x, upstream = torch.randn(9) * 100, torch.randn(9)
    assert torch.equal(gradient(lambda x: precision.float_quantize(x, 2, 1), x, upstream), upstream)


def test_second_derivatives_and_per_sample_gradients():
    quantizer, x = Quantizer(FINE, COARSE, **NEAREST), torch.randn(6, 3, requires_grad=True)
    (first,) = torch.autograd.grad(quantizer(x).square().sum(), x, create_graph=True)
    assert torch.equal(first, coarse(2 * fine(x)))
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], torch.full((6, 3), 2.0))
    assert torch.equal(torch.func.vmap(torch.func.grad(lambda row: quantizer(row).square().sum()))(x), first)


def test_containers_are_rounded_inside():
    x, indices, Pair = torch.randn(5), torch.arange(5), namedtuple("Pair", "first second")
    found = Quantizer(COARSE, **NEAREST)(OrderedDict(a=Pair(x, indices), b=[None, (x,)], c=x.max(0)))
    assert type(found) is OrderedDict and found["a"].second is indices and found["b"][0] is None
    assert torch.equal(found["a"].first, coarse(x)) and torch.equal(found["b"][1][0], coarse(x))
    assert found["c"].values == coarse(x).max()


LAYERS = {
    "conv": [nn.Conv1d(4, 2, 3), nn.ConvTranspose1d(4, 2, 3), nn.LazyConv1d(2, 1)],
    "linear": [nn.Linear(6, 3)],
    "pool": [nn.AvgPool1d(2), nn.AdaptiveMaxPool1d(2), nn.LPPool1d(2, 2)],
    "pad": [nn.ZeroPad1d(1), nn.ReflectionPad1d(1), nn.CircularPad1d(1)],
    "activation": [nn.ReLU(), nn.GELU(), nn.Softmax(1), nn.PReLU()],
    "normalization": [
        nn.BatchNorm1d(4),
        nn.InstanceNorm1d(4),
        nn.LayerNorm(6),
        nn.GroupNorm(2, 4),
        getattr(nn, "RMSNorm", nn.LayerNorm)(6),
    ],
    "dropout": [nn.Dropout(), nn.AlphaDropout()],
    None: [nn.Identity(), nn.Flatten()],
}


@both
@pytest.mark.parametrize("family", [*filter(None, LAYERS), "loss"])
def test_a_type_rounds_its_family_alone(how, family):
    x = torch.randn(3, 4, 6)
    for name, layers in copy.deepcopy(LAYERS).items():
        for layer in layers:
            plain = layer.eval()(x)
            found = how(layer, [family], FINE, **NEAREST)(x)
            assert torch.equal(found, fine(plain) if name == family else plain), layer


@both
def test_layers_with_several_arguments_or_results(how):
    x, target = torch.randn(2, 3, 8), torch.randn(2, 3, 8)
    loss = how(nn.MSELoss(), ["loss"], FINE, **NEAREST)
    assert torch.equal(loss(x, target=target), fine(nn.MSELoss()(x, target)))
    values, indices = how(nn.MaxPool1d(2, return_indices=True), "pool", FixedPoint(16, -1), **NEAREST)(x * 9)
    plain = nn.MaxPool1d(2, return_indices=True)(x * 9)
    assert torch.equal(values, (plain[0] / 2).round() * 2) and torch.equal(indices, plain[1])


def test_lower_works_in_place_and_keeps_the_keys():
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2))).eval()
    plain, x = copy.deepcopy(model), torch.randn(9, 4)
    assert lower(model, ["linear"], FINE, **NEAREST) is model
    assert list(model.state_dict()) == list(plain.state_dict())
    assert torch.equal(model(x), fine(plain[1](fine(plain[0](x)))))


def test_sequential_lower_makes_a_copy():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ModuleDict({"act": nn.Tanh()})).eval(), torch.randn(9, 4)
    plain = model[0](x)
    lowered = sequential_lower(model, ["linear", "activation"], FINE, **NEAREST)
    for wrapper, kind in (lowered[0], nn.Linear), (lowered[1]["act"], nn.Tanh):
        assert isinstance(wrapper, nn.Sequential) and [type(part) for part in wrapper] == [kind, Quantizer]
    assert list(lowered.state_dict()) == ["0.0.weight", "0.0.bias"]
    assert lowered[0].in_features == 4 and lowered[0].weight is not model[0].weight
    assert not any(module.training for module in lowered.modules())
    assert torch.equal(lowered[0](x), fine(plain))
    assert torch.equal(model[0](x), plain) and torch.equal(lowered[0][:1](x), plain)


@pytest.mark.parametrize("first", [lower, sequential_lower])
@both
@pytest.mark.parametrize("nested", [False, True])
def test_lowering_again_replaces_the_formats(first, how, nested):
    plain, x, upstream = nn.LeakyReLU(0.5), torch.randn(99), torch.randn(99)
    model = copy.deepcopy(nn.Sequential(nn.Sequential(plain)) if nested else plain)
    model = first(model, ["activation"], COARSE, COARSE, **NEAREST)
    model = how(model, ["activation", "activation"], FINE, FINE, **NEAREST)
    assert torch.equal(model(x), fine(plain(x)))
    assert torch.equal(gradient(model, x, upstream), gradient(plain, x, fine(upstream)))
    assert [module.forward_number for module in model.modules() if isinstance(module, Quantizer)] in ([], [FINE])
    assert torch.equal(how(model, ["activation"])(x), plain(x))


@pytest.mark.parametrize("first", [lower, sequential_lower])
@both
def test_other_types_keep_their_formats(first, how):
    plain, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(9, 4)
    model = how(first(copy.deepcopy(plain), ["linear"], COARSE, **NEAREST), ["activation"], FINE, **NEAREST)
    assert torch.equal(model(x), fine(coarse(plain[0](x)).tanh()))


@both
def test_a_shared_layer_stays_shared_and_rounds_once_a_call(how):
    layer, x = nn.Linear(4, 4), torch.randn(9, 4)
    model = how(copy.deepcopy(nn.Sequential(layer, layer, nn.Sequential(layer))), ["linear"], FINE)
    assert model[0] is model[1] is model[2][0]
    torch.manual_seed(1)
    found = model(x)
    torch.manual_seed(1)
    for _ in range(3):
        x = precision.fixed_point_quantize(layer(x), 16, 5)
    assert torch.equal(found, x)


@both
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_round_and_stand_alone(how, clone):
    plain, x = nn.Sequential(nn.Linear(4, 4)), torch.randn(9, 4)
    model = how(copy.deepcopy(plain), ["linear"], COARSE, **NEAREST)
    other = clone(model)
    assert torch.equal(other(x), coarse(plain(x)))
    assert torch.equal(lower(other, ["linear"], FINE, **NEAREST)(x), fine(plain(x)))
    other[0].weight.data.zero_()
    assert torch.equal(other(x), fine(plain[0].bias).expand(9, 4))
    assert torch.equal(model(x), coarse(plain(x)))


def test_a_hook_added_after_unpickling_does_not_displace_the_rounding(monkeypatch):
    monkeypatch.setattr(RemovableHandle, "next_id", 0)
    saved = pickle.dumps(lower(nn.Tanh(), ["activation"], COARSE, **NEAREST))
    RemovableHandle.next_id = 0  # as in a fresh process
    layer, x = pickle.loads(saved), torch.randn(9)
    layer.register_forward_hook(lambda *arguments: None)
    assert torch.equal(layer(x), coarse(x.tanh()))


@both
def test_a_transformer_is_rounded_in_inference_too(how):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    model = how(model, ["linear", "activation", "normalization"], FINE, **NEAREST)
    for mask in None, torch.tensor([[False, False, True], [False, False, False]]):
        with torch.no_grad():
            y = model(torch.randn(2, 3, 8), src_key_padding_mask=mask)
        assert torch.equal(y, fine(y)) and y.any()


@both
def test_parametrized_weights_are_left_alone(how):
    layer, x = parametrize.register_parametrization(nn.Linear(4, 4), "weight", nn.Softplus()), torch.randn(9, 4)
    plain = layer(x)
    assert torch.equal(how(layer, ["linear", "activation"], COARSE, **NEAREST)(x), coarse(plain))


@both
def test_a_lowered_model_learns(how):
    x = torch.randn(64, 4)
    model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(inplace=True), nn.Linear(16, 1))
    model = how(model, ["linear", "activation"], FloatingPoint(5, 4), BlockFloatingPoint(8))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(60):
        optimizer.zero_grad()
        loss = (model(x) - x[:, :1]).square().mean()
        loss.backward()
        optimizer.step()
    assert loss < 0.02


@both
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_bad_arguments_change_nothing(how):
    model, x = nn.Tanh(), torch.randn(9)
    with pytest.raises(InputError, match="unknown layer type 'convs'. Did you mean 'conv'"):
        how(model, ["activation", "convs"], COARSE)
    with pytest.raises(InputError, match="unknown layer type"):
        how(model, [nn.Tanh], COARSE)
    with pytest.raises(InputError, match="backward_number is 8"):
        how(model, ["activation"], COARSE, 8)
    with pytest.raises(InputError, match="Give a torch.nn.Module"):
        how(model.state_dict(), ["activation"], COARSE)
    with pytest.raises(UnsupportedError, match="model.1: .*TorchScript"):
        how(nn.Sequential(model, torch.jit.script(nn.ReLU())), ["activation"], COARSE)
    assert torch.equal(model(x), x.tanh())
