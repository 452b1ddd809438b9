# Your own Python on both sides of the model: steps.py scales the fee before it, and decides after it.
model: output/churn.onnx
input: data/customers.csv
output: output/own_steps/
feed:
  - {python: "steps:raised_fee", columns: [monthly_fee], to: monthly_fee, args: {percent: 20}}
  - {column: plan, fill: ""}
  - {column: months, fill: .nan}
fetch:
  offer: {python: "steps:Offer", tensors: [output_probability], columns: [plan], args: {risk: 0.5}}
keep: [id]
