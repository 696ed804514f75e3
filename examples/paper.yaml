# A paper's comparison in small: six methods at four degrees of label skew, three seeds, and the same number of
# trials for each method under each seed. Then:
#   fedkin report results/paper --by partition.alpha --figures paper
data: digits
partition: {kind: dirichlet, clients: 10}
split: {validation: 0.15}
model: {name: mlp, widths: [64]}
train: {rounds: 30, lr: 0.4, batch: 32}
tune: auto
search: {trials: 6}
sweep:
  runs:
    - {method: local, label: Local}
    - {method: fedavg, label: FedAvg}
    - {method: fedper, label: FedPer}
    - {method: ditto, label: Ditto}
    - {method: fedproto, label: FedProto}
    - {method: fedprism, label: FedPrism}
  partition.alpha: [0.1, 0.3, 1, 10]
  seed: [0, 1, 2]
