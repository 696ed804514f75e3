# Whether `pick` keeps up with the best single method, on a sample of Fashion-MNIST.
# `short_batch` and `rebalance` are as for the figures in docs/results.md.
data: {source: fashion-mnist, limit: 20000, merge_test: true}
split: {validation: 0.15}
train: {rounds: 20, batch: 20, short_batch: full, eval_every: 0}
cluster: {actors: 1}
tune: {train.lr: [0.03, 0.1]}
sweep:
  partition:
    - {kind: iid, clients: 21}
    - {kind: dirichlet, clients: 21, alpha: 0.3}
    - {kind: groups, clients: 21}
  method: [local, fedavg, fedavg-ft, fedper, ditto, {name: fedprism, rebalance: false}, pick]
  seed: [0, 1, 2]
retune: false  # as for the figures in docs/results.md
