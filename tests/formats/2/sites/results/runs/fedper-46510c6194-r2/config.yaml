name: demo
label: null
seed: 0
data:
  source: fedkin://sites
  label: ill
  client: site
  drop:
  - tired
  - level
  - days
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
  limit: null
  merge_test: false
  dates: null
  rename: null
  recode: null
  task: null
  time: null
  positive: null
  pool: null
partition:
  kind: natural
  clients: 20
  alpha: null
  balance: false
  min_size: 10
  classes: 2
  groups: 3
  by: labels
  sample: null
  drift: null
split:
  test: 0.25
  validation: 0.0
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
  - 4
method:
  name: fedper
  private_layers: 1
train:
  rounds: 2
  per_round: null
  dropout: 0.0
  epochs: 1
  batch: 10
  drop_last: false
  lr: 0.3
  optimizer: sgd
  momentum: 0.0
  weight_decay: 0.0
  amsgrad: false
  focal: 0.0
  class_weights: null
  augment: false
  eval_every: 1
  transfer: false
  layer_study: []
  engine: auto
  precision: float32
  checkpoint_every: null
  keep_predictors: true
  lr_decay: 1.0
  clip_norm: null
  select: last
  eval_clients: null
metric: null
cluster:
  backend: sites
  address: sites/consortium/admin
  file: null
  actors: auto
  cpus_per_actor: auto
  gpus_per_actor: auto
  server_gpus: auto
  wait: 0.01
  retries: 5
  state_mb: 256.0
  logical_gpus: false
  deadline: 0.01
  quorum: null
tracking:
  uri: null
  enabled: false
privacy: null
faulty: null
aggregate: null
compress: null
time: null
