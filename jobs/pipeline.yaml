# The embeddings of embed.yaml, with the model cut into two stages that each run in a process of their own.
model: hf://Xenova/all-MiniLM-L6-v2
input: data/reviews.parquet
output: output/pipeline/
feed:
  - text: review
fetch:
  embedding: {apply: [mean_pool, normalize]}
parallel: {pipeline: 2}
