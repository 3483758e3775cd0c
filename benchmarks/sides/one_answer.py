"""A process that only opens a model and predicts one text: python -m benchmarks.sides.one_answer PACKAGE MODEL TEXT"""

import sys
from importlib import import_module

if __name__ == "__main__":
    package, model, text = sys.argv[1:]
    import_module(package).load(model).predict([text])
