# Which package does a sentence of Python's docstrings come from? Eight clients with few rows adapt MiniLM, beside a bag
# of words. It needs the `pretrained` extra, and downloads the model once (90 MB).
data: {source: python-docs, limit: 1100}
partition: {kind: dirichlet, clients: 8, alpha: 1}
split: {test: 0.4, validation: 0.15}
model: {name: "hf:sentence-transformers/all-MiniLM-L6-v2", adapter: lora, length: 32}
train: {rounds: 8, batch: 8, optimizer: adam, lr: 0.005, eval_every: 0}
sweep:
  runs:
    - {method: local}
    - {method: fedavg}
    - {method: fedavg-ft}
    - {method: local, label: local on words, model: linear, tune: {train.lr: [0.01, 0.03, 0.1, 0.3, 1]}}
    - {method: fedavg, label: fedavg on words, model: linear, tune: {train.lr: [0.01, 0.03, 0.1, 0.3, 1]}}
    - {method: fedavg-ft, label: fedavg-ft on words, model: linear, tune: {train.lr: [0.01, 0.03, 0.1, 0.3, 1]}}
