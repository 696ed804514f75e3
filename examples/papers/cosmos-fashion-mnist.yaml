# COSMOS with three architectures and `cnn` teachers, on a sample of Fashion-MNIST. The protocol is ours.
data: {source: fashion-mnist, limit: 7000, merge_test: true}
split: {validation: 0.15, public: 1000}
model: [mlp, lenet, cnn, lenet]
train: {rounds: 10, batch: 20, eval_every: 0, keep_predictors: false}
cluster: {actors: 1}
tune: {train.lr: [0.03, 0.1], method.ft_epochs: [0, 1], method.lam: [0.3, 1]}
sweep:
  partition:
    - {kind: groups, clients: 24}
    - {kind: dirichlet, clients: 24, alpha: 0.5}
  runs:
    - {method: local}
    - {method: cosmos}
    - {method: fedmd}
    - {method: fedct}
    - {method: comet}
    - {method: fedavg, model: cnn}
  seed: [0, 1, 2]
retune: false  # as for the figures in docs/results.md
