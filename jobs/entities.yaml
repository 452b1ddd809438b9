# A tag for each token, special ones included, beside the token's id.
model: hf://dslim/bert-base-NER
input: data/pairs.csv
output: output/entities/
feed:
  - text: passage
fetch:
  label: {apply: [label]}
  token_ids: input_ids
keep: [passage]
