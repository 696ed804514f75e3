# Recovery after concept drift: at round 16, half of the clients of three planted groups pass their data round.
data: {source: fashion-mnist, limit: 10000, merge_test: true}
partition: {kind: groups, clients: 21, drift: {kind: swap, at: 16, fraction: 0.5}}
split: {validation: 0.15}
train: {rounds: 30, batch: 20, keep_predictors: false}
cluster: {actors: 1}
tune: {train.lr: [0.03, 0.1]}
sweep:
  method: [local, fedavg, ifca, fedclust, fedamp, fedprism]
  seed: [0, 1, 2]
retune: false  # as for the figures in docs/results.md
