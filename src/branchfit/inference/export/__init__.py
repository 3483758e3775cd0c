"""A classifier as one ONNX file, which `branchfit-runtime` and any ONNX runtime can run."""
