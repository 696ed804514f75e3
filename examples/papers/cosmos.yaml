# COSMOS with four architectures and a VGG-16 teacher, on the paper's data sets. Not run.
# The paper's: 25 clients in 5 groups, 10 rounds, a pool of a fifth. Its code's: the order, the radius and Adam.
# The paper has λ = 5, but that term has no gradient in the code, so `authors` has no consistency.
# Ours: the rates, the epochs, and groups that share out the classes evenly, where the paper has a Dirichlet α of 5.
partition: {kind: groups, clients: 25, groups: 5}
split: {validation: 0.1, public: 10000}
data.limit: 50000
model: [alexnet, resnet18, mobilenetv2, squeezenet]
train: {rounds: 10, epochs: 5, batch: 64, short_batch: full, optimizer: adam}
tune: {train.lr: [0.0001, 0.001]}
sweep:
  data.source: [emnist, cifar-10, cifar-100, tiny-imagenet]
  runs:
    - {method: local}
    - {method: {name: cosmos, teacher_model: vgg16}, label: cosmos}
    - method: {name: cosmos, teacher_model: vgg16, tilt: false, last: private, clusters: 5, consistency: 0}
      label: authors
    - {method: fedmd}
    - {method: {name: fedct, quorum: 0}}
    - {method: comet}
    - {method: fedavg, model: resnet18}
  seed: [0, 1, 2]
