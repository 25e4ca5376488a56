#!/usr/bin/env bash
# Installs a wheel or a git URL into a clean environment outside the checkout. With nothing else on
# the PATH, it then runs `isobit tune` and the README's Python examples.
#   tests/package/check_install.sh dist/isobit-*.whl
#   tests/package/check_install.sh "git+file://$PWD"
set -euo pipefail
root=$(realpath "$(dirname "$0")/../..")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

uv venv --quiet "$scratch/env"
# An example may use PyTorch, which uv links from its cache.
uv pip install --quiet --system-certs --python "$scratch/env" "$1" numpy \
  "$(grep -o 'torch==[0-9.]*' "$root/pyproject.toml")"
grep '^Tag: .*-manylinux' "$scratch"/env/lib/python*/site-packages/isobit-*.dist-info/WHEEL

cd "$scratch"
# shellcheck disable=SC2016
sed -n '/^```python$/,/^```$/{/^```/!p}' "$root/README.md" >example.py
[[ -s example.py ]] || { echo "README.md has no Python example." && exit 1; }
clean() { env -i HOME="$scratch" PATH="$scratch/env/bin" "$@"; }
clean isobit tune silu_and_mul --set T=4 --set D=256 --set F=bf16
clean python example.py
