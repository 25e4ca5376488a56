#!/usr/bin/env bash
# Runs the plugins' tests on the CPU, in each engine as its makers publish it. The engines and what
# they import are laid over the active environment, which stays as it is.
#   tests/engines/check.sh [ENGINE==VERSION...]
set -euo pipefail
here=$(dirname "$(realpath "$0")")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
(($#)) || set -- vllm==0.26.0 vllm==0.35.0 sglang==1.0.1

install() { uv pip install --quiet --system-certs --no-deps --only-binary :all: --target "$@"; }

install "$scratch/common" --requirements "$here/requirements.txt"
for engine; do
  echo "$engine"
  install "$scratch/$engine" "$engine"
  # A plugin stays loaded, so each file has a process of its own.
  for file in "$here/test_${engine%%==*}"*.py; do
    PYTHONPATH=$scratch/$engine:$scratch/common${PYTHONPATH:+:$PYTHONPATH} \
      python -m pytest --quiet --disable-warnings "$file"
  done
done
