model: model
input: in
output: out
feed:
  - {text: text, max_length: 8}
fetch:
  result: {apply: [mean_pool, normalize]}
device: cpu
shard: {rows: 2}
max_failed: {rows: 1}
