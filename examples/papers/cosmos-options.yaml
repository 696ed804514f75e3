# COSMOS with its authors' order, radius and consistency loss, beside our defaults, under Dirichlet skew.
data: {source: fashion-mnist, limit: 7000, merge_test: true}
partition: {kind: dirichlet, clients: 24, alpha: 0.5}
split: {public: 1000}
model: [mlp, {name: mlp, widths: [64]}]
train: {rounds: 10, batch: 20, lr: 0.1, eval_every: 0, keep_predictors: false}
cluster: {actors: 1}
sweep:
  method:
    - local
    - fedmd
    - cosmos
    - {name: cosmos, last: private}
    - {name: cosmos, clusters: 5}
    - {name: cosmos, last: private, clusters: 5, consistency_loss: mse, consistency: 5}
  seed: [0, 1, 2]
