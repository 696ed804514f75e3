# FedRef on the paper's classification data. Not run; the protocol is ours.
# For segmentation, point data.source at a folder of volumes and masks, with model=unet.
split: {validation: 0.1}
model: cnn
train: {rounds: 100, per_round: 10, batch: 32}
tune: {train.lr: [0.01, 0.05]}
sweep:
  runs:
    - {data.source: cinic-10, partition: {kind: dirichlet, clients: 10, alpha: 0.5}}
    - {data.source: femnist, partition: {kind: natural, sample: 100}}
  method: [local, fedavg, fedprox, fedopt, fedref]
  method.mode: [anchor, trend]
  seed: [0, 1, 2]
