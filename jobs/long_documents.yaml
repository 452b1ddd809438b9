# Documents longer than the model takes: an embedding for each chunk, and one for the whole.
model: hf://Xenova/all-MiniLM-L6-v2
input: data/documents.parquet
output: output/long_documents/
feed:
  - {text: document, max_length: 64, overflow: {chunk: {overlap: 16}}}
fetch:
  chunks: {apply: [mean_pool, normalize]}
  embedding: {apply: [mean_pool, mean_chunks, normalize]}
keep: [id]
