# Reads lines of text with a PaddleOCR recogniser, such as PP-OCRv4's.
# Put its inference model in output/recogniser/, and its dictionary (ppocr_keys_v1.txt) in output/characters.txt.
model: output/recogniser
input: data/lines.parquet
output: output/ocr/
feed:
  - {image: line, resize: [48, 320], channels: bgr, mean: 0.5, std: 0.5}
fetch:
  text: {python: "steps:Spell", files: [output/characters.txt], args: {dictionary: output/characters.txt}}
keep: [id]
