# Reads lines of text with a PaddleOCR recogniser. Unpack its inference model in output/ocr_rec/.
model: output/ocr_rec
input: data/photos.parquet
output: output/ocr
keep: [id]
feed:
  - {image: photo, resize: [48, 320], mean: 0.5, std: 0.5, channels: bgr}
fetch:
  characters: {apply: [argmax]}   # for each step, a place in the model's dictionary; 0 is the blank
