"""`distinfer.Predictor`: a model to run from Python, arrays in and arrays out."""
