"""Paddle's model files to a program, with no Paddle installed."""
