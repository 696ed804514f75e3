data:
  source: rows.csv
  label: ill
  client: site
  drop: [tired, level, days]
model:
  name: mlp
  widths: [4]
method: {name: knn-per}
train: {rounds: 2, lr: 0.3}
cluster: {backend: inprocess}
tracking: {enabled: false}
