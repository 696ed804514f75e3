# PLayer-FL and `pick` on UCI Heart Disease in its one-file form. Give the file: data.source=heart.csv
# docs/results.md says how to keep the 740 complete rows that the paper uses.
data: {source: heart_disease_uci.csv, label: num, client: dataset, drop: [id, slope, ca, thal]}
split: {test: 0.2, validation: 0.16}
model: {name: mlp, widths: [50, 20, 20]}
train:
  batch: 32
  short_batch: full
  optimizer: adam
  amsgrad: true
  weight_decay: 0.0001
  focal: 3
  class_weights: [0.129, 0.181, 0.223, 0.224, 0.243]
  eval_every: 0
cluster: {actors: 1}
tune: {train.lr: [0.003, 0.01, 0.05], train.rounds: [20, 50]}
sweep:
  method: [local, fedavg, fedavg-ft, playerfl, playerfl-random, pick]
  seed: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
