"""A frozen transformer of the BERT family as one ONNX Runtime graph, in fp32 or int8."""
