# COSMOS with three architectures on a sample of Fashion-MNIST. The protocol is ours, and nothing is tuned.
# FedAvg needs one architecture. It gets the largest, and two epochs, since a round of COSMOS has two passes.
data: {source: fashion-mnist, limit: 6000, merge_test: true}
split: {validation: 0.1, public: 800}
model: [{name: mlp, widths: [128]}, {name: mlp, widths: [64, 64]}, lenet, {name: mlp, widths: [128]}]
train: {rounds: 10, batch: 16, eval_every: 0, keep_predictors: false}
cluster: {actors: 1}
sweep:
  partition:
    - {kind: groups, clients: 18}
    - {kind: dirichlet, clients: 18, alpha: 0.5}
    - {kind: dirichlet, clients: 18, alpha: 0.1}
  runs:
    - {method: local}
    - {method: cosmos, label: cosmos}
    - {method: {name: cosmos, tilt: false, last: private, clusters: 5, consistency: 0}, label: authors}
    - {method: fedmd}
    - {method: fedct}
    - {method: comet}
    - {method: fedavg, model: {name: mlp, widths: [128]}, train.epochs: 2}
  seed: [10, 11, 12]
