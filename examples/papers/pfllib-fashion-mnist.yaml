# PFLlib's Fashion-MNIST table. Not run: it needs 2,000 rounds of each method.
# PFLlib reports the best round on test rows, drops short batches, and redraws the partition; fedkin does none of these.
data: {source: fashion-mnist, merge_test: true}
partition: {kind: dirichlet, clients: 20, alpha: 0.1, balance: true, min_size: 40}
model: cnn
train: {rounds: 2000, batch: 10, lr: 0.005, eval_every: 10}
sweep:
  method: [local, fedavg, fedprox, perfedavg, fedper, fedrep, {name: fedbabu, ft_epochs: 10}, ditto, pfedme, fedamp, fedala]
  seed: [0, 1, 2]
