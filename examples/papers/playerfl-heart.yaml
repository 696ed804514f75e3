# PLayer-FL on UCI Heart Disease in its one-file form. Not run. Give the file: data.source=heart_disease_uci.csv
# The paper drops incomplete rows, keeps Adam's state across rounds, and tests each client's best validation checkpoint.
data: {source: heart_disease_uci.csv, label: num, client: dataset, drop: [id, slope, ca, thal]}
split: {test: 0.2, validation: 0.16}
model: {name: mlp, widths: [50, 20, 20]}
train:
  rounds: 50
  batch: 32
  optimizer: adam
  amsgrad: true
  weight_decay: 0.0001
  focal: 3
  class_weights: [0.129, 0.181, 0.223, 0.224, 0.243]
  eval_every: 10
tune: {train.lr: [0.001, 0.003, 0.01]}
sweep:
  method: [local, fedavg, fedavg-ft, playerfl, playerfl-random, pick]
  seed: [0, 1, 2, 3, 4]
