# Whether `pick` keeps up with the best single method, on a sample of Fashion-MNIST. Not run.
data: {source: fashion-mnist, limit: 8000}
split: {validation: 0.15}
train: {rounds: 20, eval_every: 0}
sweep:
  partition:
    - {kind: iid, clients: 21}
    - {kind: dirichlet, clients: 21, alpha: 0.3}
    - {kind: groups, clients: 21}
  method: [local, fedavg, fedavg-ft, fedper, ditto, fedprism, pick]
  seed: [0, 1, 2]
