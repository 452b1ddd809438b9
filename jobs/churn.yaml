# A scikit-learn pipeline as ONNX, on a CSV with strings and empty cells. The pipeline fills in what is missing.
model: output/churn.onnx
input: data/customers.csv
output: output/churn/
feed:
  - {column: plan, fill: ""}
  - {column: months, fill: .nan}
  - {column: monthly_fee, fill: .nan}
fetch:
  label: output_label
  probabilities: output_probability
keep: [id]
