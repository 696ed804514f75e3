# Four methods, each tuned on validation rows and then run under three seeds, and a blend of them for each client.
data: digits
partition: {kind: dirichlet, clients: 10, alpha: 0.3}
split: {validation: 0.15}
train: {rounds: 15}
sweep:
  method: [local, fedavg, ditto, fedper, pick]
  seed: [0, 1, 2]
tune:
  train.lr: [0.05, 0.15]
  method.lam: [0.1, 1.0]  # only for the methods that have it
