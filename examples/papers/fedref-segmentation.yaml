# FedRef on segmentation: find the garment in a noisy image. Clients differ in the garments' sizes. The protocol is ours.
data: {source: fashion-masks, limit: 1000, merge_test: true}
partition: {kind: dirichlet, clients: 20, alpha: 0.3}
model: unet
train: {rounds: 30, per_round: 5, eval_every: 0, keep_predictors: false}
cluster: {actors: 1}
sweep:
  method: [fedavg, fedopt, fedref]
  seed: [10, 11, 12]
