#!/usr/bin/env bash
# Build an environment with the real fastai, sentence-transformers, SetFit and OpenVINO, for the parity tests and benchmarks:
#
#   benchmarks/peers_env.sh DIR
#   BRANCHFIT_FASTAI_PYTHON=DIR/bin/python pytest tests/store/test_fastai_parity.py
#
# Run it with BranchFiT's environment active. DIR borrows that one's packages, so both sides use the
# same torch, spaCy and SentencePiece, and nothing is installed outside DIR.
set -euo pipefail

if [ $# -ne 1 ]; then
    echo "usage: $0 DIR" >&2
    exit 2
fi
folder=$1

python -c 'import importlib.util, sys
if not all(map(importlib.util.find_spec, ("torch", "spacy"))):
    sys.exit("torch or spaCy is missing: run pip install \".[fastai]\" first")'

packages='import sysconfig; print(sysconfig.get_path("purelib"))'
python -m venv --without-pip "$folder"
python -c "$packages" >"$("$folder/bin/python" -c "$packages")/borrowed.pth"

install() { python -m pip --python "$folder/bin/python" install --quiet --no-compile "$@"; }
# fastai's tokenizer raises a NameError with fastcore 2.3.
install fastcore==2.2.22 'plum-dispatch<2.10' fastprogress fastdownload fasttransform \
    cloudpickle ipython matplotlib pandas pillow pyyaml requests scikit-learn scipy
# Its own requirements include torchvision, which text models do not need and which may replace torch.
install --no-deps fastai==2.8.12
# All that it requires comes with BranchFiT.
install --no-deps sentence-transformers
install accelerate evaluate
# Without its telemetry package, it reports nothing.
install --no-deps openvino
install --no-deps setfit
# Version 1 has the same name, so it stays off the path until a test asks for it.
install --no-deps --target "$folder/fastai1" fastai==1.0.61

"$folder/bin/python" -c 'import fastai.text.all'
echo "$folder/bin/python"
