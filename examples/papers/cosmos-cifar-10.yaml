# COSMOS with three architectures on 14,000 images of CIFAR-10. The protocol is ours, and nothing is tuned.
# FedAvg needs one architecture. It gets the largest, and two epochs, since a round of COSMOS has two passes.
# For images in a folder for each class: data.source=FOLDER
data: {source: cifar-10, limit: 14000, merge_test: true}
split: {validation: 0.1, public: 1200}
model: [{name: mlp, widths: [128]}, {name: mlp, widths: [64, 64]}, lenet, {name: mlp, widths: [128]}]
train: {rounds: 10, batch: 20, eval_every: 0, keep_predictors: false}
cluster: {actors: 1}
sweep:
  partition:
    - {kind: groups, clients: 18}
    - {kind: dirichlet, clients: 18, alpha: 0.5}
    - {kind: dirichlet, clients: 18, alpha: 0.1}
  runs:
    - {method: local}
    - {method: cosmos}
    - {method: fedmd}
    - {method: fedct}
    - {method: comet}
    - {method: fedavg, model: {name: mlp, widths: [128]}, train.epochs: 2}
  seed: [10, 11, 12]
