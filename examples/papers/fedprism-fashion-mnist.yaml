# FedPrism and its baselines on a sample of Fashion-MNIST. The protocol is ours, and nothing is tuned.
# FedAvg gets two epochs, since a round of FedPrism trains two models.
data: {source: fashion-mnist, limit: 8000, merge_test: true}
split: {validation: 0.1}
model: {name: mlp, widths: [128]}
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
    - {method: {name: fedprism, rebalance: false}, label: fixed shares}
    - {method: {name: fedprism, rebalance: false, adapt: true}, label: adapt}
    - {method: {name: fedprism, ablation: no-cluster}, label: no-cluster}
    - {method: {name: fedprism, ablation: no-routing}, label: no-routing}
    - {method: ifca}
    - {method: fedclust}
    - {method: fedamp}
    - {method: fedavg, train.epochs: 2}
  seed: [10, 11, 12]
