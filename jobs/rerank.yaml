# How well each passage answers its query, from a cross-encoder.
model: hf://cross-encoder/ms-marco-MiniLM-L6-v2
input: data/pairs.csv
output: output/rerank/
feed:
  - text: [query, passage]
fetch:
  score: logits
