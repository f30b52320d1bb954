#!/bin/sh
# Install the torch build that suits this machine. Arguments: python, requirement, and an optional package index.
set -eu
python=$1 requirement=$2 index=${3:-}
install() { "$python" -m pip install --quiet "$@"; }

if [ -n "$index" ]; then
    install --index-url "$index" "$requirement"
elif "$python" -m pip show --quiet torch 2>/dev/null; then
    :
elif nvidia-smi -L >/dev/null 2>&1 || [ "$(uname)" != Linux ]; then
    install "$requirement"
else
    # The default build for Linux brings gigabytes of CUDA. Take a CPU build from pip's own sources or from PyTorch's.
    install "$requirement+cpu" 2>/dev/null ||
        install --retries 1 --index-url https://download.pytorch.org/whl/cpu "$requirement" ||
        install "$requirement"
fi
"$python" -c "from importlib.metadata import version; print('Using torch', version('torch'))"
echo "For another build: rm -r .venv && make setup TORCH_INDEX=https://download.pytorch.org/whl/cu126 (or TORCH=torch==X)"
