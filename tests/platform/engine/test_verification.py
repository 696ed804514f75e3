"""The default engine gives the eager one's numbers: by screening, by verifying, and by stepping down."""

import random
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import grammar
from fedkin.core.rows import Rows
from fedkin.engine.compile import rules
from fedkin.engine.kernels import dense, skinny_product
from fedkin.engine.requests import Predict
from fedkin.engine.runner import Engine, JobFailure
from fedkin.engine.stacked import routing
from grammar import Block, of
from helpers import TINY, run
from zoo import FLAT, IMAGE, RAGGED, ZOO, answers, assert_engines_agree, assert_near, requests, seq, wide, workspace


def habit(name, width=6):
    return (grammar.HABITS | grammar.VECTOR_HABITS)[name](random.Random(0), width)


REASONS = {
    "reversed gradient": "backward pass of its own",
    "clipped gradient": "backward pass of its own",
    "backward hook": "hook on a gradient",
    "parameter hook": "hook on a gradient",
    "activation hook": "hook on a gradient",
    "batch mean": "other rows of the batch, through mean",
    "gated batch mean": "other rows of the batch, through mean",
    "batch maximum": "other rows of the batch, through max",
    "rolled rows": "other rows of the batch, through roll",
    "attention over rows": "other rows of the batch, through matmul",
    "over the length": "batch's length",
    "branch on data": "branches on a tensor's value",
    "a list of values": "tolist",
    "noise": "random numbers with randn_like",
    "python's random": "Python's random numbers",
    "counter": "changes `calls`",
    "iterator": "holds `calls`",
    "running mean": "writes to 1.mean",
    "rebound mean": "writes to 1.mean",
    "write under no_grad": "writes to 1.layer.weight",
    "max norm": ".data",
    "weight's data": ".data",
    "filled by slices": "a view of a tensor in place",
}


def both(build, shape=FLAT, sizes=RAGGED, **options):
    """The eager engine's answers, the default one's, and that engine."""
    engines = [Engine(workspace(shape, build, kind)) for kind in ("eager", "auto")]
    return *(answers(engine, requests(engine.space, sizes, **options)) for engine in engines), engines[1]


def assert_identical(expected, found):
    assert [(a.weights - b.weights).norm() for a, b in zip(expected, found, strict=True)] == [0] * len(expected)


@pytest.fixture
def unverified(monkeypatch):
    monkeypatch.setattr(routing, "verify", lambda *_: None)


@pytest.mark.parametrize("name", REASONS)
def test_what_a_sample_may_miss_is_refused_without_one(name, unverified):
    def build():
        return seq(nn.Linear(6, 6), habit(name))

    expected, found, engine = both(build)
    assert_identical(expected, found)
    answers(engine, requests(engine.space, RAGGED))
    assert engine.used == {"eager"}
    assert [REASONS[name] in notice for notice in engine.notices] == [True]
    insisting = Engine(workspace(FLAT, build, "stacked"))
    with pytest.raises(JobFailure, match=f"train.engine is stacked.*{REASONS[name]}"):
        answers(insisting, requests(insisting.space, RAGGED))


@pytest.mark.parametrize(("sizes", "used"), [((10, 8), "stacked"), ((10, 7), "eager")])
def test_a_branch_on_the_length_matters_only_at_lengths_that_occur(sizes, used, unverified):
    def build():
        return seq(Block(lambda m, x: (m.a if len(x) == 2 else m.b)(x), a=nn.Linear(6, 6), b=nn.Linear(6, 6)))

    expected, found, engine = both(build, sizes=sizes)
    assert engine.used == {used}
    torch.testing.assert_close(dict(found[1].weights), dict(expected[1].weights))


STACKED = ["detached layer", "layer under no_grad", "buffer as weight", "half-frozen batch norm", "double layer"]
STACKED += ["weight norm", "pruned", "closure", "stash", "forward hook", "vector as weight", "tied", "batch norm twice"]


@pytest.mark.parametrize("name", STACKED)
@pytest.mark.parametrize("pulled", [False, True], ids=["low rank", "proximal"])
def test_fast_paths_act_only_on_what_they_recognise(name, pulled, unverified, capfd):
    options = {"mu": 2.0, "anchor": lambda model: model.draw(1), "train": {"weight_decay": 0.1}} if pulled else {}
    assert_engines_agree((100,), lambda: seq(habit(name, 100)), [10, 7, 3] * (1 if pulled else 10), **options)
    assert capfd.readouterr().err == ""


def test_a_token_beyond_the_table_is_not_read_from_the_next_client(unverified):
    engine = Engine(workspace("tokens", lambda: seq(nn.Embedding(20, 4)), "auto"))
    asked = requests(engine.space, RAGGED)
    engine.space.inputs.stored[asked[0].rows.index[0], 0] = 20
    with pytest.raises(JobFailure, match="IndexError") as failure:
        answers(engine, asked)
    assert failure.value.owner == 0


def test_dropout_in_eval_mode_predicts_eagerly_and_repeatably():
    found = []
    for kind in ("eager", "auto"):
        engine = Engine(workspace(FLAT, lambda: seq(of(lambda x: F.dropout(x, 0.5))), kind))
        found += answers(engine, [Predict(engine.space.models["net"].initial, Rows(np.arange(20)))])
    assert found[0].equal(found[1])
    assert engine.notices == ["net predicts on the eager engine: it draws dropout masks in eval mode."]


def overshooting(weight, x, delta, lr, keep, descend=skinny_product.descend):
    descend(weight, x, delta, 1.02 * lr, keep)


def pulling_nowhere(self, deltas, lr, keep, descend=dense.Dense.descend):
    return descend(self, deltas, lr, 1.0) and False


def forgetting_updates(x, weight, left, right, rank):
    return dense.product(x, weight)


def unsummed(self, factors):
    return self.weight * factors.sum()


BROKEN = {
    "fused update": (skinny_product, "descend", overshooting, {}),
    "proximal term": (dense.Dense, "descend", pulling_nowhere, {"mu": 0.1, "anchor": lambda model: model.initial}),
    "low rank": (dense, "_low_rank_product", forgetting_updates, {}),
    "sum inside the stack": (dense.LowRank, "weighted_sum", unsummed, {}),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_wrong_fast_path_steps_down_to_the_plain_one(name, monkeypatch):
    monkeypatch.setattr(*BROKEN[name][:3])
    expected, found, engine = both(wide, (100,), [10, 7, 3] * 10, **BROKEN[name][3])
    for own, other in zip(expected, found):
        assert_near(other.weights.vector(), own.weights.vector(), engine.space.models["net"].initial.vector(), 1e-4)
    assert engine.used == {"stacked"}
    assert ["trains on the plain stacked path" in notice for notice in engine.notices] == [True]


def test_a_wrong_rule_steps_down_to_eager_in_training_and_in_prediction(monkeypatch):
    linear = rules.linear
    monkeypatch.setattr(rules, "linear", lambda *given: 1.02 * linear(*given))
    expected, found, engine = both(ZOO["dense"][1])
    assert_identical(expected, found)
    answers(engine, [Predict(found[0].weights, Rows(np.arange(20)))])
    assert [notice.split(":")[0] for notice in engine.notices] == [
        "net trains on the eager engine",
        "net predicts on the eager engine",
    ]


def test_a_miscompiled_kernel_is_found(tmp_path, monkeypatch):
    if not shutil.which("cc"):
        pytest.skip("no C compiler")
    compiler = tmp_path / "cc"
    # Every window's winner becomes the image's first place.
    compiler.write_text('#!/bin/sh\nexec cc "$@" "-D__builtin_convertvector(v,t)=(t){0}"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("FEDKIN_CC", str(compiler))
    expected, found, engine = both(ZOO["strided, padded"][1], IMAGE)
    torch.testing.assert_close(dict(found[0].weights), dict(expected[0].weights))
    assert "without fused updates or kernels" in engine.notices[0]


def test_verifying_changes_no_bits():
    settings = TINY | {"model": {"name": "mlp", "widths": [16], "dropout": 0.2}, "sweep.method": ["ditto", "cosmos"]}
    with mock.patch.object(routing, "verify", wraps=routing.verify) as verify:
        verified = run(settings)
    assert verify.call_count > 3
    with mock.patch.object(routing, "verify"):
        plain = run(settings, out="plain")
    assert [(r["digest"], r["loss"]) for r in verified.runs] == [(r["digest"], r["loss"]) for r in plain.runs]


@pytest.mark.parametrize("start", [lambda w: w.map(torch.Tensor.double), lambda w: w.map(torch.Tensor.half)])
def test_weights_that_only_the_eager_path_takes_go_there(start):
    expected, found, engine = both(ZOO["dense"][1], start=start)
    assert_identical(expected, found)
    assert "it is given" in engine.notices[0]


def test_an_unexpected_exception_fails_the_run(monkeypatch):
    monkeypatch.setattr(skinny_product, "descend", mock.Mock(side_effect=KeyError("oops")))
    with pytest.raises(JobFailure, match=r"oops.*a fault in fedkin"):
        both(ZOO["dense"][1])


def test_out_of_memory_means_a_narrower_stack(monkeypatch):
    def linear(step, *given, linear=rules.linear):
        if step.width > 2:
            torch.empty(1 << 60, dtype=torch.uint8)
        return linear(step, *given)

    monkeypatch.setattr(rules, "linear", linear)
    expected, found, engine = both(ZOO["dense"][1], sizes=RAGGED * 2)
    torch.testing.assert_close([dict(end.weights) for end in found], [dict(end.weights) for end in expected])
    assert (engine.used, engine.notices) == (
        {"stacked"},
        ["net trains in stacks of 2 or fewer: wider ones ran out of memory."],
    )
