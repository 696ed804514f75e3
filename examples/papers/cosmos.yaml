# COSMOS with four architectures and a VGG-16 teacher, on the paper's data sets. Not run; the protocol is ours.
partition: {kind: groups, clients: 24, groups: 3}
split: {validation: 0.1, public: 5000}
model: [alexnet, resnet18, mobilenetv2, squeezenet]
train: {rounds: 50, batch: 64, momentum: 0.9, eval_every: 5}
tune: {train.lr: [0.003, 0.01]}
sweep:
  data.source: [emnist, cifar-10, cifar-100, tiny-imagenet]
  runs:
    - {method: local}
    - {method: {name: cosmos, teacher_model: vgg16}}
    - {method: fedmd}
    - {method: fedct}
    - {method: comet}
    - {method: fedavg, model: resnet18}
  seed: [0, 1, 2]
