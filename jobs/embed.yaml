# Sentence embeddings. scripts/demo makes the input from data/reviews.txt and runs this.
model: hf://Xenova/all-MiniLM-L6-v2
input: data/reviews.parquet
output: output/embeddings/
feed:
  - text: review
fetch:
  embedding: {tensor: last_hidden_state, apply: [mean_pool, normalize]}
keep: [id, review]
