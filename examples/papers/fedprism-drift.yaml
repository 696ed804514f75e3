# Recovery after concept drift: at round 16, half of the clients of three planted groups pass their data round.
data: {source: fashion-mnist, limit: 8000, merge_test: true}
partition: {kind: groups, clients: 21, drift: {kind: swap, at: 16, fraction: 0.5}}
model: {name: mlp, widths: [128]}
train: {rounds: 30, batch: 16, keep_predictors: false}
cluster: {actors: 1}
sweep:
  method: [local, fedavg, ifca, fedclust, fedamp, fedprism]
  seed: [10, 11, 12]
