# A shared last block and a personal head on a frozen ImageNet backbone.
data: {source: fashion-mnist, limit: 1200}
partition: {kind: dirichlet, clients: 6, alpha: 0.5}
model: pretrained.py:resnet18
method: {name: fedper, private_layers: [fc]}
train: {rounds: 4, batch: 32, optimizer: adam, lr: 0.001, eval_every: 0}
