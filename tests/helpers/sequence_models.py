"""Float models of sequences: one for each construct, and three that are trained on the digits."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from helpers.common import Net

TIME, FEATURES, WIDTH = 4, 5, 8
SEQUENCE = (TIME, FEATURES)
IMAGE = (4, 6, 7)
CAUSAL = torch.ones(TIME, TIME, dtype=torch.bool).triu(1)


def net(function, *modules, **parameters):
    model = Net(function, **dict(zip("abcd", modules)))
    for name, shape in parameters.items():
        model.register_parameter(name, nn.Parameter(torch.randn(shape) / 2))
    return model


def widen():
    return nn.Linear(FEATURES, WIDTH)


def head(features=WIDTH):
    return nn.Linear(features, 4)


def recurrent(kind, **options):
    return kind(FEATURES, WIDTH, **{"batch_first": True, **options})


def encoder_layer(**options):
    return nn.TransformerEncoderLayer(WIDTH, 2, 16, **{"batch_first": True, **options})


def varied(module):
    """With factors and offsets that are not 1 and 0."""
    for parameter in module.parameters():
        parameter.data += torch.randn_like(parameter) / 4
    return module


def last_output(m, x):
    return m.b(m.a(x)[0][:, -1])


def both_last_states(m, x):
    _, (hidden, cell) = m.a(x)
    return m.b(torch.cat([hidden[-2], hidden[-1], cell[-1]], 1))


def learned_state(m, x):
    state = tuple(part.expand(-1, x.size(0), -1).contiguous() for part in (m.hidden, m.cell))
    return last_output_of(m, m.a(x, state))


def last_output_of(m, results):
    return m.b(results[0][:, -1])


def encoder_and_decoder(m, x):
    _, state = m.a(x[:, :3])
    return m.c(m.b(x[:, 3:], state)[0])


def cell_loop(m, x):
    state = None
    outputs = []
    for step in x.transpose(0, 1):
        state = m.a(step, state)
        outputs.append(state[0] if isinstance(state, tuple) else state)
    return m.b(torch.stack(outputs).mean(0))


def own_cell(m, x):
    hidden = x.new_zeros(x.shape[0], WIDTH)
    for time in range(TIME):
        hidden = torch.tanh(m.a(x[:, time]) + m.b(hidden))
    return hidden


def attention_by_hand(m, x):
    batch = x.shape[0]
    query, key, value = m.a(x).reshape(batch, TIME, 3, 2, 4).permute(2, 0, 3, 1, 4)
    scores = (query @ key.transpose(-2, -1)) / math.sqrt(4)
    weights = scores.masked_fill(CAUSAL, -math.inf).softmax(-1)
    return m.b((weights @ value).transpose(1, 2).reshape(batch, TIME, WIDTH))


def heads_in_the_batch(m, x):
    query, key, value = (y.reshape(TIME, -1, 4).transpose(0, 1) for y in m.a(x.transpose(0, 1)).chunk(3, -1))
    scores = torch.baddbmm(CAUSAL * -1e9, query * 0.5, key.transpose(1, 2))
    mixed = torch.bmm(scores.softmax(2), value).transpose(0, 1).reshape(-1, WIDTH)
    return m.b(mixed).view(TIME, -1, 4).transpose(0, 1)


def with_einsum(m, x):
    query, key, value = m.a(x).unflatten(-1, (3, 2, 4)).unbind(2)
    weights = (torch.einsum("bqhd,bkhd->bhqk", query, key) + m.bias).softmax(-1)
    return torch.einsum("bqhd,hdo->bqo", torch.einsum("...hqk,...khd->...qhd", weights, value), m.out)


def fused_attention(**options):
    def forward(m, x):
        query, key, value = m.a(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(query, key, value, **options).flatten(1)

    return net(forward, nn.Linear(FEATURES, 3 * WIDTH))


def attention_pooling(m, x):
    outputs, _ = m.a(x)
    weights = (outputs.tanh() @ m.query).softmax(1)
    return m.b(torch.bmm(weights.unsqueeze(1), outputs).squeeze(1))


def learned_queries(m, x):
    return m.a(m.queries.expand(x.shape[0], -1, -1), x, x, need_weights=False)[0]


def class_token(m, x):
    tokens = torch.cat([m.token.expand(x.shape[0], -1, -1), m.a(x)], 1) + m.positions
    return m.c(m.b(tokens)[:, 0])


def time_first_encoder(m, x):
    tokens = m.a(x.transpose(0, 1)) * math.sqrt(WIDTH) + m.positions
    return m.c(m.b(tokens, nn.Transformer.generate_square_subsequent_mask(TIME)).mean(0))


def norm_by_hand(m, x):
    y = m.a(x)
    return m.gain * (y - y.mean(-1, keepdim=True)) / torch.sqrt(y.var(-1, keepdim=True, unbiased=False) + 1e-5)


def rms_by_hand(m, x):
    y = m.a(x)
    return y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-6) * m.gain


def between_convolutions(norm):
    return nn.Sequential(nn.Conv2d(4, 6, 3, padding=1), varied(norm), nn.ReLU(), nn.Conv2d(6, 3, 1))


def multi_head(**options):
    return varied(nn.MultiheadAttention(WIDTH, 2, batch_first=True, **options))


RECURRENT = {
    "lstm": lambda: net(last_output, recurrent(nn.LSTM), head()),
    "gru, two layers": lambda: net(lambda m, x: m.b(m.a(x)[1][-1]), recurrent(nn.GRU, num_layers=2), head()),
    "rnn": lambda: net(lambda m, x: m.b(m.a(x)[0]), recurrent(nn.RNN), head()),
    "rnn with relu": lambda: net(last_output, recurrent(nn.RNN, nonlinearity="relu", bias=False), head()),
    "bidirectional": lambda: net(both_last_states, recurrent(nn.LSTM, num_layers=2, bidirectional=True), head(24)),
    "bidirectional gru": lambda: net(last_output, recurrent(nn.GRU, bidirectional=True), head(16)),
    "time first": lambda: net(
        lambda m, x: m.b(m.a(x.permute(1, 0, 2))[0]).permute(1, 2, 0), recurrent(nn.GRU, batch_first=False), head()
    ),
    "projection": lambda: net(last_output, recurrent(nn.LSTM, num_layers=2, proj_size=3), head(3)),
    "learned state": lambda: net(learned_state, recurrent(nn.LSTM), head(), hidden=(1, 1, 8), cell=(1, 1, 8)),
    "encoder and decoder": lambda: net(encoder_and_decoder, recurrent(nn.LSTM), recurrent(nn.LSTM), head()),
    "lstm cell": lambda: net(cell_loop, nn.LSTMCell(FEATURES, WIDTH), head()),
    "gru cell": lambda: net(cell_loop, nn.GRUCell(FEATURES, WIDTH), head()),
    "rnn cell": lambda: net(cell_loop, nn.RNNCell(FEATURES, WIDTH), head()),
    "own cell": lambda: net(own_cell, widen(), nn.Linear(WIDTH, WIDTH)),
    "after a convolution": lambda: net(
        lambda m, x: m.b(m.a(x).relu().transpose(1, 2))[0].flatten(1),
        nn.Conv1d(TIME, FEATURES, 2),
        recurrent(nn.LSTM),
    ),
}
ATTENTION = {
    "by hand": lambda: net(attention_by_hand, nn.Linear(FEATURES, 3 * WIDTH), head()),
    "heads in the batch": lambda: net(heads_in_the_batch, nn.Linear(FEATURES, 3 * WIDTH), head()),
    "einsum": lambda: net(with_einsum, nn.Linear(FEATURES, 3 * WIDTH), bias=(2, TIME, TIME), out=(2, 4, 3)),
    "fused": fused_attention,
    "fused, causal": lambda: fused_attention(is_causal=True, scale=0.7),
    "fused, masked": lambda: fused_attention(attn_mask=~CAUSAL.T),
    "pooling": lambda: net(attention_pooling, recurrent(nn.GRU), head(), query=(WIDTH,)),
    "multi-head": lambda: net(lambda m, x: m.b(y := m.a(x), y, y, attn_mask=CAUSAL), widen(), multi_head()),
    "further keys": lambda: net(
        lambda m, x: m.b(y := m.a(x), y, y)[0], widen(), multi_head(add_bias_kv=True, add_zero_attn=True)
    ),
    "learned queries": lambda: net(learned_queries, multi_head(kdim=FEATURES, vdim=FEATURES), queries=(1, 3, WIDTH)),
    "class token": lambda: net(
        class_token, widen(), encoder_layer(), head(), token=(1, 1, WIDTH), positions=(1, TIME + 1, WIDTH)
    ),
    "pre-norm encoder": lambda: nn.Sequential(
        widen(),
        nn.TransformerEncoder(
            encoder_layer(norm_first=True, activation="gelu"), 2, nn.LayerNorm(WIDTH), enable_nested_tensor=False
        ),
    ),
    "time-first encoder": lambda: net(
        time_first_encoder, widen(), encoder_layer(batch_first=False), head(), positions=(TIME, 1, WIDTH)
    ),
    "mixing in time": lambda: net(lambda m, x: m.mixing @ m.a(x), widen(), mixing=(3, TIME)),
}
NORMALIZATIONS = {
    "layer norm": lambda: nn.Sequential(widen(), varied(nn.LayerNorm(WIDTH)), head()),
    "layer norm of two axes": lambda: nn.Sequential(widen(), varied(nn.LayerNorm((TIME, WIDTH)))),
    "rms norm": lambda: nn.Sequential(widen(), varied(nn.RMSNorm(WIDTH))),
    "centred already": lambda: nn.Sequential(widen(), nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)),
    "large eps": lambda: nn.Sequential(widen(), nn.LayerNorm(WIDTH, eps=0.5)),
    "layer norm by hand": lambda: net(norm_by_hand, widen(), gain=(WIDTH,)),
    "rms norm by hand": lambda: net(rms_by_hand, widen(), gain=(WIDTH,)),
}
OF_IMAGES = {
    "group norm": lambda: between_convolutions(nn.GroupNorm(2, 6)),
    "instance norm": lambda: between_convolutions(nn.InstanceNorm2d(6, affine=True)),
    "tracked instance norm": lambda: between_convolutions(nn.InstanceNorm2d(6, track_running_stats=True)),
}
CASES = {
    **{name: (make, SEQUENCE) for name, make in (RECURRENT | ATTENTION | NORMALIZATIONS).items()},
    **{name: (make, IMAGE) for name, make in OF_IMAGES.items()},
}

VOCABULARY = 1000


def with_positions(m, x):
    return m.c(m.a(x) * math.sqrt(WIDTH) + m.b(torch.arange(x.shape[1])))


def fields(m, x):
    return m.c(torch.cat([m.a(x[:, 0]), m.b(x[:, 1:].long()).flatten(1)], 1))


def table():
    return nn.Embedding(VOCABULARY, FEATURES, padding_idx=0)


OF_TOKENS = {
    "embedding": lambda: net(lambda m, x: m.c(m.b(m.a(x))[0][:, -1]), table(), recurrent(nn.LSTM), head()),
    "tokens with time first": lambda: net(
        lambda m, x: m.b(m.a(x.t()))[1][-1], table(), recurrent(nn.GRU, batch_first=False)
    ),
    "positions": lambda: net(with_positions, table(), nn.Embedding(TIME, FEATURES), widen()),
    "fields": lambda: net(fields, table(), table(), head(TIME * FEATURES)),
    "bag": lambda: nn.Sequential(nn.EmbeddingBag(VOCABULARY, FEATURES), widen()),
    "indexing": lambda: net(lambda m, x: m.rows[x].sum(1), rows=(VOCABULARY, 4)),
}
