# A vector of length 1 for each photo, stored in halves.
model: hf://facebook/dinov2-small
input: data/photos.parquet
output: output/image_embeddings/
feed:
  - image: photo
fetch:
  embedding: {tensor: pooler_output, apply: [normalize, {cast: float16}]}
keep: [id]
