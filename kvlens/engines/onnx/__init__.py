"""Exporting a model to ONNX, and running the export."""
