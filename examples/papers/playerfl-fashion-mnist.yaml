# PLayer-FL on Fashion-MNIST. The paper takes the first 10,000 images where this samples them, and augments more strongly.
data: {source: fashion-mnist, limit: 10000, merge_test: true}
partition: {kind: dirichlet, clients: 5, alpha: 0.5}
split: {test: 0.2, validation: 0.16}
model: cnn3
train:
  rounds: 75
  batch: 128
  short_batch: full
  optimizer: adam
  amsgrad: true
  weight_decay: 0.0001
  augment: true
  eval_every: 0
  keep_predictors: false
cluster: {actors: 1}
tune: {train.lr: [0.0005, 0.001]}
sweep:
  method: [playerfl, playerfl-random, fedavg-ft, local]
  seed: [0, 1, 2]
retune: false  # as for the figures in docs/results.md
