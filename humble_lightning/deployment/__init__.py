"""The predictor file, ONNX and tables of decisions."""
