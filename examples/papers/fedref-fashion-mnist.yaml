# FedRef on a sample of Fashion-MNIST, with strong skew and few clients a round. The protocol is ours.
# `gated` corrects only when the loss rose, as the authors' code does.
data: {source: fashion-mnist, limit: 6000, merge_test: true}
partition: {kind: dirichlet, clients: 30, alpha: 0.1}
split: {validation: 0.15}
model: {name: mlp, widths: [128]}
train: {rounds: 60, per_round: 4, batch: 16, eval_every: 2, keep_predictors: false}
cluster: {actors: 1}
sweep:
  runs:
    - {method: fedavg}
    - {method: fedprox}
    - {method: fedopt, tune: {method.server_lr: [0.003, 0.01]}}
    - {method: fedref, label: fedref}
    - {method: {name: fedref, mode: trend, kappa: 0.2, gate: true}, label: gated}
    - {method: {name: fedref, mode: anchor}, label: anchor}
  seed: [10, 11, 12, 13, 14]
