data: {source: rows.csv, label: outcome, client: site}
model: {name: mlp, widths: [4]}
method: {name: fedprism, clusters: 2}
train: {rounds: 3, lr: 0.5}
cluster: {backend: inprocess}
tracking: {enabled: false}
