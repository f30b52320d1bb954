#!/bin/sh
# Install a torch build that this machine's driver and cards can run, and say which and why.
# Arguments: python, requirement, a package index or '' to choose one, and packages that must match the build.
set -eu
python=$1 requirement=$2 index=${3:-}
shift $(($# < 3 ? $# : 3))
indexes=https://download.pytorch.org/whl

install() { "$python" -m pip install --quiet "$@"; }
fail() { echo "$*" >&2 && exit 1; }
ask() { nvidia-smi --query-gpu="$1" --format=csv,noheader 2>/dev/null; }

# PyTorch's builds of this release, best first: name, oldest driver, lowest and highest compute capability times ten.
# The first is also the one on PyPI.
builds() {
    case $requirement in
    *==2.8* | *==2.10*) echo cu128 525 70 129 ;;
    *==2.11*) echo cu130 580 75 129 && echo cu128 525 75 129 ;;
    *) echo cu130 580 75 129 ;;
    esac
    echo cu126 525 50 90
}

choose_for_cards() {
    driver=$(ask driver_version | head -n 1)
    [ "${driver%%.*}" -ge 525 ] ||
        fail "Driver $driver is too old: every supported torch needs 525 or later. Have it updated, or run on the" \
            "CPU with: make setup TORCH_INDEX=$indexes/cpu"
    capabilities=$(ask compute_cap | sort -nu)
    lowest=$(echo "$capabilities" | head -n 1 | tr -d .) highest=$(echo "$capabilities" | tail -n 1 | tr -d .)
    machine="$(ask name | sort -u | paste -sd, -) (compute capability $(echo "$capabilities" | paste -sd, -))"
    machine="$machine with driver $driver"
    build=$(builds | awk -v driver="${driver%%.*}" -v lowest="$lowest" -v highest="$highest" \
        'driver + 0 >= $2 && lowest + 0 >= $3 && highest + 0 <= $4 { print $1; exit }')
    [ -n "$build" ] ||
        fail "No build of $requirement runs on $machine. torch 2.10 has one for compute capability 7.0 to 12.0 on" \
            "driver 525 or later: make setup TORCH=torch==2.10.0. TORCH_INDEX=... chooses a build yourself."
    echo "Chose the $build build of $requirement, the newest that runs on $machine."
    # On Arm, PyPI has CPU builds of the older releases.
    [ "$(uname -m) $build" = "x86_64 $(builds | awk 'NR == 1 { print $1 }')" ] || index=$indexes/$build
}

install_for_cpu() {
    cat <<END
Chose the CPU build of $requirement, because nvidia-smi shows no GPU here. It cannot train on one.
If this is a cluster's login node, rm -r .venv, and run make setup on a GPU node, or name the build:
  make setup TORCH_INDEX=$indexes/cu126   # V100 to H200, driver 525 or later
  make setup TORCH_INDEX=$indexes/cu130   # T4 to Blackwell, driver 580 or later
END
    # The default build for Linux brings gigabytes of CUDA. Take a CPU build from pip's own sources or from PyTorch's.
    install "$requirement+cpu" 2>/dev/null || install --retries 1 --index-url $indexes/cpu "$requirement" || {
        echo "No CPU build could be fetched. Taking pip's default build, which is larger and also runs on the CPU."
        install "$requirement"
    }
}

installed() { "$python" -c "from importlib.metadata import version; print(version('torch'))" 2>/dev/null; }

"$python" -c "import sys; sys.exit(sys.version_info < (3, 10))" ||
    fail "rankwise needs Python 3.10 or later, not $("$python" -V). rm -r .venv && make setup PYTHON=python3.X"
has_gpu=$(nvidia-smi -L 2>/dev/null | grep -c '^GPU') || true
case $(installed || true) in
'' | 1.* | 2.[0-79].*) supported= ;;
*) supported=yes ;;
esac

if [ -n "$index" ]; then
    echo "Taking $requirement from $index, as TORCH_INDEX asks."
    install --index-url "$index" "$requirement"
elif [ -n "$supported" ]; then
    echo "Keeping the torch that is installed. For another, rm -r .venv first."
elif [ "$(uname)" != Linux ] || [ "${requirement#*+}" != "$requirement" ]; then
    install "$requirement"
elif [ "$has_gpu" -gt 0 ]; then
    choose_for_cards
    install ${index:+--index-url "$index"} "$requirement"
else
    install_for_cpu
fi
[ $# = 0 ] || install ${index:+--extra-index-url "$index"} "torch==$(installed)" "$@"
echo "Using torch $(installed)."

if [ "$has_gpu" -gt 0 ] && ! fault=$("$python" -c "import torch; torch.ones(1, device='cuda').sum().item()" 2>&1); then
    echo "Warning: this torch cannot compute on the GPU here: $(echo "$fault" | grep Error | tail -n 1)" >&2
    echo "For another build: rm -r .venv && make setup TORCH_INDEX=... (see docs/machines.md)" >&2
fi
