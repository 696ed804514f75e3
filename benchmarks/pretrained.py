"""FedAvg on MiniLM with 20 clients, against peft in a plain loop on the same cores: python benchmarks/pretrained.py

`lora` compares a round, and `head` twenty rounds with the one pass through the base. The loop pads each batch only to
its own longest row.
"""

import argparse
import time
from functools import partial

import numpy as np
import torch

import common
from fedkin.data import loading
from fedkin.data.settings import Data
from fedkin.hub.libraries import require
from fedkin_pipelines import backends
from fedkin_pipelines.config.loading import read
from fedkin_pipelines.running.feature_cache import FeatureCache

BASE, CLIENTS, ROWS, BATCH, LR = "sentence-transformers/all-MiniLM-L6-v2", 20, 640, 16, 0.003
ROUNDS = {"lora": 4, "head": 20}


def plain(adapter: str, rounds: int) -> list[float]:
    """Each round's seconds."""
    transformers, peft, data = require("transformers"), require("peft"), loading.load(Data("python-docs"))
    rows = np.random.default_rng(0).permutation(len(data.labels))[:ROWS].reshape(CLIENTS, -1, BATCH)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(BASE, num_labels=len(data.label_names))
    if adapter == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS")).train()
    else:
        model.eval().bert.requires_grad_(False)
    tokenizer, (column,) = transformers.AutoTokenizer.from_pretrained(BASE), data.inputs

    def batch_of(own: np.ndarray) -> dict:
        texts = [column.names[code] for code in column.values[own]]
        encoded = tokenizer(texts, padding=True, truncation=True, max_length=128, return_tensors="pt")
        return dict(encoded, labels=torch.from_numpy(data.labels[own]))

    clients, trained = [list(map(batch_of, own)) for own in rows], [x for x in model.parameters() if x.requires_grad]
    shared, seconds = [x.detach().clone() for x in trained], []
    for _ in range(rounds):
        began, total = time.perf_counter(), list(map(torch.zeros_like, shared))
        for batches in clients:
            for own, value in zip(trained, shared):
                own.data.copy_(value)
            optimizer = torch.optim.Adam(trained, LR)
            for batch in batches:
                optimizer.zero_grad()
                model(**batch).loss.backward()
                optimizer.step()
            total = [value + own.detach() / CLIENTS for value, own in zip(total, trained)]
        shared = total
        seconds.append(time.perf_counter() - began)
    return seconds


def ours(adapter: str) -> float:
    settings = {
        "data": {"source": "python-docs", "limit": ROWS},
        "partition": {"kind": "iid", "clients": CLIENTS},
        "split.test": 0,
        "model": {"name": f"hf:{BASE}", "adapter": adapter},
        "train": {"rounds": ROUNDS[adapter], "batch": BATCH, "optimizer": "adam", "lr": LR, "eval_every": 0},
    }
    (run,), _ = common.fedkin(settings)
    if adapter == "lora":
        return run["seconds_per_round"]
    setup = backends.plan(read({}, list(settings.items()))).specs[0].setup
    began = time.perf_counter()
    FeatureCache(lambda _: None).ready(setup)  # as the command did before its first round
    return time.perf_counter() - began + run["seconds"]


def both(adapter: str) -> tuple[float, float]:
    theirs = plain(adapter, 2)[-1] if adapter == "lora" else sum(plain(adapter, ROUNDS[adapter]))
    return theirs, ours(adapter)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("adapters", nargs="*", default=list(ROUNDS))
    parser.add_argument("--repeats", type=int, default=common.TURNS)
    arguments = parser.parse_args()
    print("| adapter | timed | peft, s | fedkin, s | speed-up |\n|---|---|---|---|---|")
    for adapter in arguments.adapters:
        theirs, mine = common.medians(partial(both, adapter), arguments.repeats)
        timed = "a round" if adapter == "lora" else f"{ROUNDS[adapter]} rounds"
        print(f"| `{adapter}` | {timed} | {theirs:.1f} | {mine:.1f} | {theirs / mine:.1f}× |", flush=True)


if __name__ == "__main__":
    main()
