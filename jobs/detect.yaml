# The objects in each photo. This model's export also needs the package timm.
model: hf://facebook/detr-resnet-50
input: data/photos.parquet
output: output/detect/
feed:
  - {image: photo, resize: {shortest: 480}}
fetch:
  objects: {python: "steps:confident_boxes", tensors: [logits, pred_boxes], args: {threshold: 0.5}}
keep: [id]
