# FedRef on segmentation: find the garment in a noisy image. Clients differ in the garments' sizes. The protocol is ours.
data: {source: fashion-masks, limit: 1000, merge_test: true}
partition: {kind: dirichlet, clients: 20, alpha: 0.3}
split: {validation: 0.15}
model: unet
train: {rounds: 30, per_round: 5, eval_every: 2, keep_predictors: false}
cluster: {actors: 1}
tune: {train.lr: [0.03, 0.1]}
sweep:
  method: [fedavg, fedprox, fedopt, fedref, {name: fedref, mode: trend}]
  seed: [0, 1, 2]
retune: false  # as for the figures in docs/results.md
