# The five likeliest ImageNet classes of each photo.
model: hf://microsoft/resnet-50
input: data/photos.parquet
output: output/top5/
feed:
  - image: photo
fetch:
  top5: {apply: [softmax, {top_k: 5}, label]}
keep: [id]
