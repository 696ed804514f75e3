# FedPrism and its baselines on 14,000 images of CIFAR-10. The protocol is ours, and nothing is tuned.
# FedAvg gets two epochs, since a round of FedPrism trains two models.
# For images in a folder for each class: data.source=FOLDER
data: {source: cifar-10, limit: 14000, merge_test: true}
split: {validation: 0.1}
model: lenet
train: {rounds: 20, batch: 16, eval_every: 0, keep_predictors: false}
cluster: {actors: 1}
sweep:
  partition:
    - {kind: groups, clients: 21}
    - {kind: dirichlet, clients: 21, alpha: 0.5}
    - {kind: dirichlet, clients: 21, alpha: 0.1}
  runs:
    - {method: local}
    - {method: fedprism, label: fedprism}
    - {method: ifca}
    - {method: fedclust}
    - {method: fedamp}
    - {method: fedavg, train.epochs: 2}
  seed: [10, 11, 12]
