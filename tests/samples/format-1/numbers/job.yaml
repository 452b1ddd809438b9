model: m.onnx
input: in
output: out
feed:
  - {column: x, to: x}
fetch:
  result: y
keep: [x]
device: cpu
shard: {rows: 2}
max_failed: {rows: 1}
