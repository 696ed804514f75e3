"""Random modules, composed of PyTorch's layers and of the habits of those who write them."""

import itertools
import math
import random
import types
from collections import namedtuple

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    """`function(self, x)`, with layers, parameters and plain attributes by name. Bare tensors become buffers."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            (self.register_buffer if type(part) is torch.Tensor else self.__setattr__)(name, part)

    def forward(self, x):
        return self.function(self, x)


def of(function):
    return Block(lambda _, x: function(x))


def learned(*shape, scale=1.0):
    return nn.Parameter(scale * torch.randn(shape))


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, slope: -0.5 * slope)


class Clipped(torch.autograd.Function):
    """Its own backward pass differs from the true one only for large inputs."""

    @staticmethod
    def forward(ctx, x):
        ctx.large = x.abs() > 1.5
        return x.clone()

    @staticmethod
    def backward(ctx, slope):
        return slope * ~ctx.large


class Merging(nn.Linear):
    """LoRA that adds its matrices to the frozen one in eval mode."""

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.weight.requires_grad_(False)
        self.a, self.b, self.merged = learned(2, inputs, scale=0.3), learned(outputs, 2, scale=0), False

    def train(self, mode=True):
        if mode == self.merged:
            self.weight.data += (-1 if mode else 1) * self.b @ self.a
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.a.T @ self.b.T)


def _first_batch_centres(m, x):
    if not m.ready:
        m.shift.data.copy_(-x.detach().mean(0))
        m.ready.fill_(1)
    return x + m.shift


def _running_mean(m, x):
    if m.training:
        m.mean.mul_(0.9).add_(x.detach().mean(0), alpha=0.1)
    return x - m.mean


def _rebound_mean(m, x):
    if m.training:
        m.mean = 0.9 * m.mean + 0.1 * x.detach().mean(0)
    return x - m.mean


def _warm_up(m, x):
    m.calls += m.training
    return x * min(1, 0.5 + m.calls / 8)


def _stash(m, x):
    m.seen = x.tanh()
    return x + m.seen


def _max_norm(m, x):
    m.layer.weight.data.clamp_(-0.05, 0.05)
    return m.layer(x)


def _renormed(m, x):
    with torch.no_grad():
        m.layer.weight.mul_(0.98)
    return m.layer(x)


def _without_grad(m, x):
    with torch.no_grad():
        z = m.layer(x)
    return x + z


def _hooked_activation(m, x):
    x = m.layer(x)
    if x.requires_grad:
        x.register_hook(lambda slope: slope.clamp(-0.01, 0.01))
    return x


def _filled(m, x):
    y = x.new_zeros(x.shape)
    y[:, 1:] = x[:, :-1]
    return x + y


def _added_in_place(m, x):
    y = m.layer(x)
    y += x
    return y.relu_()


def _with(layer, change):
    change(layer)
    return layer


def _closing_over_itself(n):
    block = Block(lambda m, x: m.act(x), gain=learned(n))
    block.act = lambda x: x * (1 + 0.1 * block.gain)
    return block


def _tied(n):
    first, second = nn.Linear(n, n), nn.Linear(n, n)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


def _recurrent(r, n):
    kind, depth, first = r.choice([nn.LSTM, nn.LSTM, nn.GRU, nn.RNN]), r.choice([1, 2]), r.random() < 0.7
    options = {"bias": r.random() < 0.8, "bidirectional": r.random() < 0.3, "dropout": r.choice([0, 0.2]) * (depth - 1)}
    layer = kind(n, 8, depth, batch_first=first, **options)
    return Block(lambda m, x: m.layer(x)[0] if first else m.layer(x.transpose(0, 1))[0].transpose(0, 1), layer=layer)


def _own_attention(m, x):
    q, k, v = m.layer(x).chunk(3, -1)
    return x + (q @ k.mT / math.sqrt(x.size(-1)) + m.mask).softmax(-1) @ v


def _heads(m, x):
    rows, length, _ = x.shape
    q, k, v = m.layer(x).view(rows, length, 3, 2, 4).permute(2, 0, 3, 1, 4)
    y = F.scaled_dot_product_attention(q, k, v, dropout_p=m.p * m.training, is_causal=m.causal)
    return y.transpose(1, 2).reshape(rows, length, 8)


def _time_first(m, x):
    x = x.transpose(0, 1)
    return m.layer(x, x, x)[0].transpose(0, 1)


def _width(r):
    return r.choice([5, 16, 32, 64, 100, 128, 256, 272])


ACTIVATIONS = [nn.ReLU, nn.Tanh, nn.GELU, nn.SiLU, nn.ELU, nn.LeakyReLU, nn.Softplus, nn.Hardswish, nn.PReLU, nn.Mish]

# Each table maps a name to a function of a random generator and the shape of one row. Habits are drawn less often.
ANYWHERE = {
    "activation": lambda r, *_: r.choice(ACTIVATIONS)(),
    "relu in place": lambda r, *_: nn.Sequential(of(lambda x: x * 1), nn.ReLU(inplace=True)),
    "dropout": lambda r, *_: nn.Dropout(r.choice([0.1, 0.5])),
    "scale": lambda r, *shape: Block(lambda m, x: x * (1 + m.gain), gain=learned(*shape, scale=0.1)),
    "layer norm": lambda r, *shape: nn.LayerNorm(shape[-1], elementwise_affine=r.random() < 0.8),
    "view by size": lambda r, *shape: of(lambda x: x.reshape(x.size(0), -1).reshape(len(x), *shape)),
}
HABITS = {
    "dropout in eval": lambda r, *_: of(lambda x: F.dropout(x, 0.1)),
    "alpha dropout": lambda r, *_: nn.AlphaDropout(0.1),
    "noise": lambda r, *_: Block(lambda m, x: x + 0.1 * torch.randn_like(x) if m.training else x),
    "python's random": lambda r, *_: Block(lambda m, x: x * 0.5 if m.training and random.random() < 0.3 else x),
    "reversed gradient": lambda r, *_: of(Reversed.apply),
    "clipped gradient": lambda r, *_: of(Clipped.apply),
    "half detached": lambda r, *_: of(lambda x: 0.5 * (x + x.detach())),
    "through .data": lambda r, *_: of(lambda x: 0.5 * (x + x.data)),
    "batch mean": lambda r, *_: of(lambda x: x - 0.01 * x.mean(0)),
    "gated batch mean": lambda r, *_: Block(lambda m, x: x + m.gate * x.mean(0), gate=nn.Parameter(torch.zeros(()))),
    "batch maximum": lambda r, *_: of(lambda x: x / x.abs().max().clamp(min=3)),
    "rolled rows": lambda r, *_: of(lambda x: x + 0.1 * (x.roll(1, 0) - 1).relu()),
    "over the length": lambda r, *_: of(lambda x: x * (1 + 1 / len(x))),
    "short batches differ": lambda r, *_: Block(
        lambda m, x: x * 0.5 if x.shape[0] == m.n else x, n=r.choice([1, 2, 6])
    ),
    "branch on data": lambda r, *_: of(lambda x: x if x.abs().max() < 4 else x / 2),
    "a list of values": lambda r, *_: of(lambda x: x / max(1, *x.abs().flatten().tolist())),
    "running mean": lambda r, *shape: Block(_running_mean, mean=torch.zeros(shape)),
    "rebound mean": lambda r, *shape: Block(_rebound_mean, mean=torch.zeros(shape)),
    "counter": lambda r, *_: Block(_warm_up, calls=0),
    "iterator": lambda r, *_: Block(lambda m, x: x * (0.5 if next(m.calls) > 2 else 1), calls=itertools.count()),
    "function by identity": lambda r, *_: Block(lambda m, x: m.act(x) * (1 + (m.act is F.relu)), act=F.relu),
    "counter in a buffer": lambda r, *_: Block(_warm_up, calls=torch.tensor(0)),
    "stash": lambda r, *_: Block(_stash),
    "filled by slices": lambda r, *_: Block(_filled),
    "double": lambda r, *_: Block(
        lambda m, x: (x.double() * m.gain).float(), gain=nn.Parameter(torch.ones(()).double())
    ),
    "mask of ones": lambda r, *s: Block(lambda m, x: x * (m.mask == 1), mask=(torch.rand(s) < 0.8).float()),
    "unit length": lambda r, *_: of(lambda x: 3 * F.normalize(x + 0.1, dim=1)),
    "sorted": lambda r, *_: of(lambda x: x + 0.1 * x.sort(-1).values),
    "cumulative": lambda r, *_: of(lambda x: x + 0.01 * x.cumsum(1)),
}
VECTORS = {
    "dense": lambda r, n: nn.Sequential(nn.Linear(n, _width(r), bias=r.random() < 0.8), r.choice(ACTIVATIONS)()),
    "wide dense": lambda r, n: nn.Sequential(nn.Linear(n, 256), nn.Tanh(), nn.Linear(256, r.choice([128, 256]))),
    "batch norm": lambda r, n: nn.BatchNorm1d(n, affine=r.random() < 0.8),
    "group norm": lambda r, n: nn.GroupNorm(1, n),
    "rms norm": lambda r, n: nn.RMSNorm(n),
    "residual": lambda r, n: Block(_added_in_place, layer=nn.Linear(n, n)),
    "gated": lambda r, n: nn.Sequential(nn.Linear(n, 64), nn.GLU()),
    "two branches": lambda r, n: Block(
        lambda m, x: torch.cat([m.a(x), x, m.b(x)], 1), a=nn.Linear(n, 8), b=nn.Linear(n, 24)
    ),
    "matrix": lambda r, n: Block(lambda m, x: x @ m.w, w=learned(n, _width(r), scale=n**-0.5)),
}
VECTOR_HABITS = {
    "detached layer": lambda r, n: Block(lambda m, x: x + m.layer(x).detach(), layer=nn.Linear(n, n)),
    "layer under no_grad": lambda r, n: Block(_without_grad, layer=nn.Linear(n, n)),
    "unused layer": lambda r, n: Block(lambda m, x: x, layer=nn.Linear(n, n)),
    "training only": lambda r, n: Block(lambda m, x: x + 0.1 * m.layer(x) if m.training else x, layer=nn.Linear(n, n)),
    "used twice": lambda r, n: Block(lambda m, x: m.layer(m.layer(x).tanh()), layer=nn.Linear(n, n)),
    "used transposed": lambda r, n: Block(lambda m, x: m.layer(x).tanh() @ m.layer.weight, layer=nn.Linear(n, 64)),
    "tied": lambda r, n: _tied(n),
    "buffer as weight": lambda r, n: Block(lambda m, x: F.linear(x, m.w), w=torch.randn(128, n) * n**-0.5),
    "constant as weight": lambda r, n: Block(lambda m, x: F.linear(x, m.w[0]), w=[torch.randn(32, n) * n**-0.5]),
    "frozen": lambda r, n: nn.Sequential(nn.Linear(n, 64), nn.BatchNorm1d(64)).requires_grad_(False),
    "frozen matrix": lambda r, n: _with(nn.Linear(n, 64), lambda layer: layer.weight.requires_grad_(False)),
    "half-frozen batch norm": lambda r, n: _with(nn.BatchNorm1d(n), lambda layer: layer.weight.requires_grad_(False)),
    "cumulative batch norm": lambda r, n: nn.BatchNorm1d(n, momentum=None),
    "lora": lambda r, n: Block(
        lambda m, x: m.base(x) + x @ m.a @ m.b,
        base=nn.Linear(n, 64).requires_grad_(False),
        a=learned(n, 4, scale=0.3),
        b=learned(4, 64, scale=0),
    ),
    "merging lora": lambda r, n: Merging(n, 16),
    "set by the first batch": lambda r, n: Block(_first_batch_centres, shift=learned(n), ready=torch.zeros(())),
    "batch norm twice": lambda r, n: Block(lambda m, x: m.layer(m.layer(x).tanh()), layer=nn.BatchNorm1d(n)),
    "weight norm": lambda r, n: parametrizations.weight_norm(nn.Linear(n, _width(r))),
    "spectral norm": lambda r, n: parametrizations.spectral_norm(nn.Linear(n, 32)),
    "pruned": lambda r, n: prune.random_unstructured(nn.Linear(n, 32), "weight", 0.3),
    "max norm": lambda r, n: Block(_max_norm, layer=nn.Linear(n, 64)),
    "write under no_grad": lambda r, n: Block(_renormed, layer=nn.Linear(n, 64)),
    "weight's data": lambda r, n: Block(lambda m, x: m.layer(x) / m.layer.weight.data.norm(), layer=nn.Linear(n, 16)),
    "drop connect": lambda r, n: Block(
        lambda m, x: F.linear(x, F.dropout(m.w, 0.2, m.training)), w=learned(16, n, scale=n**-0.5)
    ),
    "forward hook": lambda r, n: _with(
        nn.Linear(n, 64), lambda layer: layer.register_forward_hook(lambda *a: a[2] * 0.5)
    ),
    "backward hook": lambda r, n: _with(
        nn.Linear(n, 64), lambda layer: layer.register_full_backward_pre_hook(lambda _, slopes: (slopes[0] * 0.5,))
    ),
    "parameter hook": lambda r, n: _with(nn.Linear(n, 64), lambda layer: layer.weight.register_hook(lambda g: g * 0.2)),
    "activation hook": lambda r, n: Block(_hooked_activation, layer=nn.Linear(n, 32)),
    "closure": lambda r, n: _closing_over_itself(n),
    "checkpoint": lambda r, n: Block(lambda m, x: checkpoint(m.layer, x, use_reentrant=False), layer=nn.Linear(n, 32)),
    "bilinear": lambda r, n: Block(
        lambda m, x: m.layer(x[:, :3], x[:, -3:]) + m.skip(x), layer=nn.Bilinear(3, 3, 8), skip=nn.Linear(n, 8)
    ),
    "einsum": lambda r, n: Block(lambda m, x: torch.einsum("bi,oi->bo", x, m.w), w=learned(16, n, scale=n**-0.5)),
    "distances": lambda r, n: Block(lambda m, x: -torch.cdist(x, m.centres) * n**-0.5, centres=learned(8, n)),
    "vector as weight": lambda r, n: Block(
        lambda m, x: x * F.linear(x, m.w).sigmoid()[:, None], w=learned(n, scale=0.1)
    ),
    "double layer": lambda r, n: Block(lambda m, x: m.layer(x.double()).float(), layer=nn.Linear(n, 16).double()),
    "gather by arange": lambda r, n: of(lambda x: x + x[torch.arange(len(x)), x.argmax(1)][:, None]),
    "attention over rows": lambda r, n: Block(
        lambda m, x: x + m.gate * (x @ x.T).softmax(1) @ x, gate=learned(1, scale=0)
    ),
}
IMAGES = {
    "convolution": lambda r, c, h, w: nn.Conv2d(
        c, r.choice([3, 8, 16]), 3, r.choice([1, 1, 2]), 1, bias=r.random() < 0.8
    ),
    "pooled": lambda r, c, h, w: nn.Sequential(
        nn.Conv2d(c, r.choice([6, 16]), 3, padding=1), nn.ReLU(), nn.MaxPool2d(min(2, h, w))
    ),
    "spectral": lambda r, c, h, w: nn.Sequential(
        nn.Conv2d(c, 32, 1), nn.Tanh(), nn.Conv2d(32, 32, 7, padding=3), nn.AvgPool2d(1, 2)
    ),
    "minimal filtering": lambda r, c, h, w: nn.Sequential(
        nn.Conv2d(c, 64, 1), nn.Tanh(), nn.Conv2d(64, 64, 3, padding=1, bias=r.random() < 0.5), nn.Conv2d(64, 4, 1)
    ),
    "patches": lambda r, c, h, w: nn.Sequential(nn.Conv2d(c, 256, 3, 2, 1), nn.Tanh(), nn.Conv2d(256, 4, 1)),
    "normalised": lambda r, c, h, w: nn.Sequential(
        nn.Conv2d(c, n := r.choice([8, 20]), 1, bias=False), nn.BatchNorm2d(n), r.choice([nn.ReLU, nn.ReLU6])()
    ),
    "depthwise": lambda r, c, h, w: nn.Conv2d(c, c, 3, padding=2, dilation=2, groups=c),
    "same": lambda r, c, h, w: nn.Conv2d(
        c, 4, 3, padding="same", padding_mode=r.choice(["zeros", "replicate", "circular"])
    ),
    "transposed": lambda r, c, h, w: nn.Sequential(nn.ConvTranspose2d(c, 3, 2, 2), nn.AvgPool2d(2)),
    "batch norm": lambda r, c, h, w: nn.BatchNorm2d(c),
    "group norm": lambda r, c, h, w: nn.GroupNorm(1, c),
    "channel dropout": lambda r, c, h, w: nn.Dropout2d(0.2),
    "pool": lambda r, c, h, w: r.choice([nn.MaxPool2d(3, 2, 1), nn.AdaptiveAvgPool2d(3), nn.AdaptiveMaxPool2d(2)]),
    "excitation": lambda r, c, h, w: Block(
        lambda m, x: x * m.layer(x.mean((2, 3))).sigmoid()[..., None, None], layer=nn.Linear(c, c)
    ),
    "dense block": lambda r, c, h, w: Block(lambda m, x: torch.cat([x, m.layer(x)], 1), layer=nn.Conv2d(c, 2, 1)),
}
IMAGE_HABITS = {
    "instance norm": lambda r, c, h, w: nn.Sequential(
        nn.ZeroPad2d(1), nn.InstanceNorm2d(c, affine=True, track_running_stats=r.random() < 0.5)
    ),
    "batch norm without memory": lambda r, c, h, w: nn.Sequential(
        nn.ZeroPad2d(1), nn.BatchNorm2d(c, track_running_stats=False)
    ),
    "response norm": lambda r, c, h, w: nn.LocalResponseNorm(2),
    "resized": lambda r, c, h, w: nn.Upsample((5, 6), mode=r.choice(["nearest", "bilinear"])),
    "shuffled": lambda r, c, h, w: nn.Sequential(nn.Conv2d(c, 4, 1), nn.PixelShuffle(2), nn.MaxPool2d(2)),
    "fixed filter": lambda r, c, h, w: Block(lambda m, x: F.conv2d(x, m.w, padding=1), w=torch.randn(4, c, 3, 3) * 0.2),
    "standardised kernel": lambda r, c, h, w: Block(
        lambda m, x: F.conv2d(x, m.w - m.w.mean((1, 2, 3), True), padding=1), w=learned(4, c, 3, 3, scale=0.2)
    ),
    "channels as rows": lambda r, c, h, w: Block(
        lambda m, x: m.layer(x.reshape(-1, 1, h, w)).reshape(-1, c, h, w), layer=nn.Conv2d(1, 1, 3, padding=1)
    ),
    "volume": lambda r, c, h, w: Block(lambda m, x: m.layer(x[:, None])[:, 0], layer=nn.Conv3d(1, 1, 3, padding=1)),
    "channels last": lambda r, c, h, w: Block(
        lambda m, x: m.layer(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), layer=nn.Linear(c, 4)
    ),
    "flipped copies": lambda r, c, h, w: of(lambda x: sum(torch.cat([x, x.flip(3)]).tanh().chunk(2))),
}
SERIES = {
    "dense": lambda r, t, n: nn.Linear(n, r.choice([8, 16])),
    "convolution": lambda r, t, n: Block(
        lambda m, x: m.layer(x.mT).mT, layer=nn.Sequential(nn.Conv1d(n, 8, 3, padding=1), nn.BatchNorm1d(8))
    ),
    "encoder": lambda r, t, n: nn.TransformerEncoderLayer(
        n, 2, 16, r.choice([0, 0.1]), batch_first=True, norm_first=r.random() < 0.5
    ),
    "own attention": lambda r, t, n: Block(
        _own_attention, layer=nn.Linear(n, 3 * n), mask=nn.Transformer.generate_square_subsequent_mask(t)
    ),
    "heads": lambda r, t, n: Block(_heads, layer=nn.Linear(n, 24), p=r.choice([0, 0.2]), causal=r.random() < 0.5),
    "time first": lambda r, t, n: Block(_time_first, layer=nn.MultiheadAttention(n, 2, dropout=r.choice([0, 0.1]))),
    "recurrent": lambda r, t, n: _recurrent(r, n),
    "class token": lambda r, t, n: Block(
        lambda m, x: torch.cat([m.token.expand(x.shape[0], -1, -1), x], 1), token=learned(1, 1, n)
    ),
}
SERIES_HABITS = {
    "recurrent over rows": lambda r, t, n: Block(lambda m, x: m.layer(x)[0], layer=nn.GRU(n, 8)),
    "rows as time": lambda r, t, n: nn.TransformerEncoderLayer(n, 2, 16, 0.0),
    "batch norm over steps": lambda r, t, n: Block(
        lambda m, x: m.layer(x.reshape(-1, n)).view(-1, t, n), layer=nn.BatchNorm1d(n)
    ),
    "scrambled": lambda r, t, n: of(lambda x: x + 0.1 * x.reshape(t, -1, n).transpose(0, 1)),
}
EMBEDDINGS = {
    "embedding": lambda r: nn.Embedding(30, 8, r.choice([None, 0])),
    "large embedding": lambda r: nn.Embedding(2000, 8, r.choice([None, 0])),
    "frozen embedding": lambda r: nn.Embedding.from_pretrained(torch.randn(30, 8)),
    "one-hot": lambda r: of(lambda ids: F.one_hot(ids, 30).float()),
    "looked up": lambda r: Block(lambda m, ids: m.table[ids], table=learned(30, 8)),
    "bounded embedding": lambda r: nn.Embedding(
        30, 8, max_norm=r.choice([None, None, 2.0]), scale_grad_by_freq=r.random() < 0.3
    ),
}
ENDS = {
    4: [nn.Flatten, lambda: of(lambda x: x.mean((2, 3))), lambda: of(lambda x: x.reshape(x.size(0), -1))],
    3: [nn.Flatten, lambda: of(lambda x: x.mean(1)), lambda: of(lambda x: x[:, -1]), lambda: of(lambda x: x.amax(1))],
}
Pair = namedtuple("Pair", "features logits")
HEADS = {
    "tuple": lambda n, k: Block(lambda m, x: (x, m.head(x)), head=nn.Linear(n, k)),
    "named tuple": lambda n, k: Block(lambda m, x: Pair(x, m.head(x)), head=nn.Linear(n, k)),
    "dict": lambda n, k: Block(lambda m, x: {"out": m.head(x), "z": x}, head=nn.Linear(n, k)),
    "object": lambda n, k: Block(lambda m, x: types.SimpleNamespace(logits=m.head(x)), head=nn.Linear(n, k)),
    "auxiliary": lambda n, k: Block(
        lambda m, x: (m.side(x), m.head(x)) if m.training else m.head(x), head=nn.Linear(n, k), side=nn.Linear(n, k)
    ),
    "temperature": lambda n, k: Block(
        lambda m, x: m.scale.exp() * m.head(x), head=nn.Linear(n, k), scale=learned(scale=0.1)
    ),
    "log softmax": lambda n, k: nn.Sequential(nn.Linear(n, k), nn.LogSoftmax(1)),
    "squeezed": lambda n, k: Block(lambda m, x: m.head(x[:, None]).squeeze(), head=nn.Linear(n, k)),
}
TABLES = {2: (VECTORS, VECTOR_HABITS), 3: (SERIES, SERIES_HABITS), 4: (IMAGES, IMAGE_HABITS)}
HABIT_SHARE, CHAIN_SHARE = 0.25, 0.12
LINKS = {
    2: lambda r, n: nn.Sequential(nn.Linear(n, _width(r), bias=r.random() < 0.8), *[nn.ReLU()] * (r.random() < 0.8)),
    4: IMAGES["pooled"],
}


def compose(seed, example, classes):
    """A module for inputs like `example`, and the names of its parts. Its weights come from torch's generator."""
    r, parts, names, x = random.Random(seed), [], [], example

    def add(name, part):
        nonlocal x
        with torch.no_grad():
            x = part.eval()(x.clone())
        parts.append(part)
        names.append(name)

    def add_some(most):
        for _ in range(r.randint(1, most)):
            odd = r.random() < HABIT_SHARE
            table = TABLES[x.dim()][odd] if r.random() < 0.65 else HABITS if odd else ANYWHERE
            name = r.choice(list(table))
            add(name, table[name](r, *x.shape[1:]))

    if x.is_floating_point() and random.Random(f"chain {seed}").random() < CHAIN_SHARE:
        for dims in (4, 2):
            for _ in range(r.randint(0, 2) if x.dim() == dims else 0):
                add("link", LINKS[dims](r, *x.shape[1:]))
            add("flatten", nn.Flatten())
        return nn.Sequential(*parts, nn.Linear(x.shape[1], classes)), [*names, "head"]
    if not x.is_floating_point():
        name = r.choice(list(EMBEDDINGS))
        add(name, EMBEDDINGS[name](r))
    if x.dim() > 2:
        add_some(3)
        add("flatten", r.choice(ENDS[x.dim()])())
    if not 4 <= x.shape[1] <= 300:
        add("dense", nn.Linear(x.shape[1], 64))
    add_some(3)
    name = r.choice(list(HEADS)) if r.random() < HABIT_SHARE else "head"
    parts.append(HEADS.get(name, nn.Linear)(x.shape[1], classes))
    return nn.Sequential(*parts), [*names, name]
