# A label and its probabilities for each review.
model: hf://distilbert/distilbert-base-uncased-finetuned-sst-2-english
input: data/reviews.parquet
output: output/sentiment/
feed:
  - text: review
fetch:
  label: {apply: [label]}
  scores: {apply: [softmax]}
