"""Hugging Face models: what their files say, and their export to ONNX."""
