# FedRef on a sample of Fashion-MNIST, with strong skew and few clients a round. The protocol is ours.
data: {source: fashion-mnist, limit: 12000, merge_test: true}
partition: {kind: dirichlet, clients: 50, alpha: 0.1}
split: {validation: 0.15}
model: lenet
train: {rounds: 100, per_round: 10, keep_predictors: false}
cluster: {actors: 1}
tune:
  train.lr: [0.03, 0.1]
  method.mu: [0.01, 0.1]
  method.server_lr: [0.003, 0.01]
  method.lambda_ref: [0.1, 1]
  method.kappa: [0.2, 0.5]
sweep:
  method: [fedavg, fedprox, fedopt, fedref, {name: fedref, mode: trend}]
  seed: [0, 1, 2]
retune: false  # as for the figures in docs/results.md
