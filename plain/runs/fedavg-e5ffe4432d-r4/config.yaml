name: demo
label: null
seed: 0
data:
  source: digits
  label: null
  client: null
  drop: []
  categorical: []
  text: null
  tokens: null
  channels: null
  decimal: null
  encoding: null
  sheet: null
  size: null
  folder: null
  mirror: null
  limit: 300
  merge_test: false
  dates: null
  rename: null
  recode: null
  task: null
  time: null
  positive: null
partition:
  kind: dirichlet
  clients: 4
  alpha: 0.5
  balance: false
  min_size: 10
  classes: 2
  groups: 3
  by: labels
  sample: null
  drift: null
split:
  test: 0.25
  validation: 0.2
  public: 0
  newcomers: 0.0
  newcomer_rounds: 5
  by: null
  column: null
  stratify: false
  folds: null
  fold: null
model:
  name: mlp
  widths:
  - 16
  - 16
method:
  name: fedavg
train:
  rounds: 4
  per_round: null
  dropout: 0.0
  epochs: 1
  batch: 32
  drop_last: false
  lr: 0.982
  optimizer: sgd
  momentum: 0.0
  weight_decay: 0.0
  amsgrad: false
  focal: 0.0
  class_weights: null
  augment: false
  eval_every: 0
  transfer: false
  layer_study: []
  engine: auto
  precision: float32
  checkpoint_every: null
  keep_predictors: true
  lr_decay: 1.0
  clip_norm: null
  select: last
metric: null
cluster:
  backend: inprocess
  address: null
  file: null
  actors: auto
  cpus_per_actor: auto
  gpus_per_actor: auto
  server_gpus: auto
  wait: 600.0
  retries: 5
  state_mb: 256.0
tracking:
  uri: null
  enabled: false
