#!/usr/bin/env bash
# Checks a wheel of scripts/wheel: its size, its tag and its exports. It then runs the package and
# the command on the oldest Python, loader and C++ runtime that the wheel's name promises.
#   tests/package/check_wheel.sh dist/isobit-*.whl
set -euo pipefail
root=$(realpath "$(dirname "$0")/../..")
# shellcheck source=scripts/setup.sh
source "$root/scripts/setup.sh"
wheel=$(realpath "$1")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

refuse() { echo "$1" >&2 && exit 1; }

bytes=$(stat --format %s "$wheel")
echo "$(basename "$wheel"): $bytes bytes"
((bytes < 45000000)) || refuse "The wheel must stay under 45 MB."
[[ $wheel == *-cp310-abi3-manylinux_2_28_x86_64.whl ]] || refuse "That is not the tag."

install_oldest_system
install_conda_packages "$venv/oldest-python" python=3.10
python=$venv/oldest-python/bin/python
"$venv/bin/uv" pip install --quiet --system-certs --python "$python" --only-binary :all: \
  --python-platform x86_64-manylinux_2_28 --target site "$wheel" numpy
"$python" "$root/tests/package/check_exports.py" site/isobit/lib/libisobit.so.0

# The loader resolves every symbol at once, and looks neither in this system's cache of libraries
# nor beside Python, which has a new C++ runtime of its own.
glibc=$oldest_system/x86_64-conda-linux-gnu/sysroot/lib64
on_oldest() {
  env -i HOME="$scratch" PYTHONPATH=site LD_BIND_NOW=1 \
    LD_PRELOAD="$oldest_system/lib/libgcc_s.so.1 $oldest_system/lib/libstdc++.so.6" \
    "$glibc/ld-linux-x86-64.so.2" --inhibit-cache --library-path "$glibc:$venv/oldest-python/lib" "$@"
}
on_oldest "$python" "$root/tests/package/oldest_system.py"
on_oldest site/isobit/bin/isobit tune silu_and_mul --set T=4 --set D=256 --set F=bf16
on_oldest site/isobit/bin/isobit compile silu_and_mul --set D=256 --set F=bf16 \
  --target gfx942 --emit hsaco --out kernel.hsaco
on_oldest site/isobit/bin/isobit cache verify
