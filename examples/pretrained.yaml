# Which package does a sentence of Python's docstrings come from? Ten clients adapt MiniLM, which is downloaded once (90 MB).
# Needs the `pretrained` extra.
data: {source: python-docs}
partition: {kind: dirichlet, clients: 10, alpha: 0.5}
model: {name: "hf:sentence-transformers/all-MiniLM-L6-v2", adapter: lora}
train: {rounds: 8, batch: 16, optimizer: adam, lr: 0.003, eval_every: 0}
sweep:
  runs:
    - {method: local}
    - {method: fedavg}
    - {method: fedavg-ft}
    - {method: fedsa-lora}
    - {method: local, label: local on words, model: linear}
    - {method: fedavg, label: fedavg on words, model: linear}
    - {method: fedavg-ft, label: fedavg-ft on words, model: linear}
