name: study
seed: 0
data:
  source: /srv/study/rows.csv
  label: outcome
  client: site
  drop: []
  categorical: []
  text: null
  tokens: null
  decimal: null
  encoding: null
  sheet: null
  size: null
  folder: null
  mirror: null
  limit: null
  merge_test: false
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
  newcomers: 0
  newcomer_rounds: 5
model:
  name: mlp
  widths:
  - 4
method:
  name: fedprism
  mix:
  - 0.4
  - 0.4
  - 0.2
  clusters: 2
  top: 2
  tau: 0.1
  temperature: 4.0
  adapt: false
  routing: true
  ablation: none
train:
  rounds: 3
  per_round: null
  dropout: 0.0
  epochs: 1
  batch: 10
  lr: 0.5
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
