# FedPrism and its baselines, on a sample of Fashion-MNIST. The protocol is ours.
data: {source: fashion-mnist, limit: 10000, merge_test: true}
partition: {kind: dirichlet, clients: 20}
split: {validation: 0.15}
train: {rounds: 30, batch: 20, eval_every: 0, keep_predictors: false}
cluster: {actors: 1}
tune: {train.lr: [0.03, 0.1]}
sweep:
  partition.alpha: [0.1, 0.3, 0.5]
  method: [local, fedavg, ifca, fedclust, fedamp, fedprism]
  seed: [0, 1, 2]
retune: false  # as for the figures in docs/results.md
