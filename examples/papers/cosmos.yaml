# COSMOS with four architectures and a VGG-16 teacher, on the paper's data sets. Not run.
# The paper's: 25 clients in 5 groups, 10 rounds, a pool of a fifth, λ = 5. Its code's: the order, the radius, the loss and Adam.
# Ours: the rates, the epochs, and groups that share out the classes evenly, where the paper has a Dirichlet α of 5.
partition: {kind: groups, clients: 25, groups: 5}
split: {validation: 0.1, public: 10000}
data.limit: 50000
model: [alexnet, resnet18, mobilenetv2, squeezenet]
train: {rounds: 10, epochs: 5, batch: 64, optimizer: adam}
tune: {train.lr: [0.0001, 0.001]}
sweep:
  data.source: [emnist, cifar-10, cifar-100, tiny-imagenet]
  runs:
    - {method: local}
    - {method: {name: cosmos, teacher_model: vgg16, last: private, clusters: 5, consistency_loss: mse, consistency: 5}}
    - {method: fedmd}
    - {method: fedct}
    - {method: comet}
    - {method: fedavg, model: resnet18}
  seed: [0, 1, 2]
