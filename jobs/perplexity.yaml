# How surprising each review is to GPT-2. The logits never leave the device.
model: hf://distilbert/distilgpt2
input: data/reviews.parquet
output: output/perplexity/
feed:
  - text: review
fetch:
  perplexity: {apply: [perplexity]}
  log_likelihood: {apply: [log_likelihood]}
