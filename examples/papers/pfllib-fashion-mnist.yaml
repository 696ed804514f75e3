# PFLlib's Fashion-MNIST table, on its own draw of clients. It has no validation rows, so nothing is tuned:
# FedBABU's epochs are PFLlib's, pFedMe scores its local copy, and the other options are our defaults. It trains 2,000 rounds.
data: {source: "pfllib_clients.py:federation"}
split: {validation: 0}
model: cnn
train: {rounds: 50, batch: 10, drop_last: true, short_batch: full, lr: 0.005, eval_every: 0, keep_predictors: false}
cluster: {actors: 1}
sweep:
  method:
    [{name: pfedme, scored: local, personal_lr: 0.01}, fedala, ditto, fedrep, {name: fedbabu, ft_epochs: 10}, fedamp,
     fedper, fedavg, local]
  seed: [0, 1, 2]
