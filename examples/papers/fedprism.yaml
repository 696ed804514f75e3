# FedPrism, its ablations and its baselines, on the paper's data sets. Not run; the protocol is ours.
# The shares are as near to the paper's as we can read it: each client adapts its own, and the server moves none.
partition: {kind: dirichlet, clients: 100}
split: {validation: 0.1}
model: cnn
train: {rounds: 100, per_round: 20, batch: 32, short_batch: full, eval_every: 10}
tune: {train.lr: [0.01, 0.05]}
sweep:
  data.source: [cifar-10, cifar-100, svhn]
  partition.alpha: [0.1, 0.3, 0.5]
  method: [local, fedavg, ifca, fedclust, fedamp, {name: fedprism, adapt: true, rebalance: false}]
  method.ablation: [none, no-global, no-cluster, no-private, no-routing]
  seed: [0, 1, 2]
