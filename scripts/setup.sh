# shellcheck shell=bash
# The set-up steps of the other scripts and of .ci/run, for Debian 12. Each does only what is
# missing. Source it with $root set to the checkout.

venv=${root:?}/.venv

step() { printf '\n== %s (at %d s)\n' "$1" "$SECONDS"; }

# Where there is no CUDA toolkit, NVRTC and ptxas come from the wheels in .venv.
activate() {
  local site=("$venv"/lib/python3*/site-packages)
  export VIRTUAL_ENV=$venv PATH=$venv/bin:$PATH:${site[0]}/nvidia/cu13/bin
}

install_packages() {
  local missing as_root=()
  mapfile -t missing < <(comm -23 <(printf '%s\n' "$@" | sort) <(
    dpkg-query --show --showformat '${db:Status-Status} ${Package}\n' "$@" 2>/dev/null |
      sed -n 's/^installed //p' | sort
  ))
  ((${#missing[@]})) || return 0
  echo "Installing ${missing[*]}"
  ((EUID == 0)) || as_root=(sudo)
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq --no-install-recommends "${missing[@]}"
}

# Installs one of pyproject.toml's dependency groups into .venv.
install_python_group() {
  local stamp=$venv/.installed-$1
  cmp -s "$root/pyproject.toml" "$stamp" && return
  if [[ ! -x $venv/bin/uv ]]; then
    /usr/bin/python3 -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check uv
  fi
  "$venv/bin/uv" pip install --quiet --system-certs --python "$venv/bin/python" \
    --group "$root/pyproject.toml:$1"
  cp "$root/pyproject.toml" "$stamp"
}

install_build_tools() {
  install_packages ca-certificates ccache clang-22 cmake g++ libbenchmark-dev libboost-context-dev \
    libcli11-dev libfmt-dev libgmock-dev libgtest-dev libjs-chart.js liblld-22-dev libmlir-22-dev \
    libpolly-22-dev libxxhash-dev libzstd-dev lld-22 llvm-22-dev mlir-22-tools ninja-build \
    nlohmann-json3-dev python3-dev python3-venv zlib1g-dev
  install_python_group build
  command -v ptxas >/dev/null || [[ -x /usr/local/cuda/bin/ptxas ]] || install_python_group nvidia
}

# Builds the given Ninja targets, and makes the package and the command part of .venv.
build() {
  mkdir -p "$root/build"
  (
    flock 9
    install_build_tools
    if [[ ! -f $root/build/build.ninja || ! -e $venv/bin/isobit || ! -d $root/build/python ]]; then
      echo "Building isobit. The first time takes several minutes."
      cmake -S "$root" -B "$root/build" -G Ninja --log-level=WARNING \
        -DISOBIT_PYTHON=ON -DISOBIT_UNITY=ON -DPython_EXECUTABLE="$venv/bin/python"
      ninja -C "$root/build" -j "$(nproc)" "$@"
      local site=("$venv"/lib/python3*/site-packages)
      echo "$root/build/python" >"${site[0]}/isobit.pth"
      ln -sf ../../build/isobit "$venv/bin/isobit"
    elif ! ninja -C "$root/build" -j "$(nproc)" "$@" >"$root/build/build.log"; then
      cat "$root/build/build.log"
      exit 3
    fi
  ) 9>"$root/build/.lock"
  activate
}

# install_conda_packages PREFIX ARGUMENT... fails if there is no program to do it.
install_conda_packages() {
  local prefix=$1 conda
  [[ ! -e $prefix/.installed ]] || return 0
  conda=$(command -v micromamba || command -v mamba || command -v conda) || return 1
  rm -rf "$prefix"
  "$conda" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
    "${@:2}" || exit
  touch "$prefix/.installed"
}

# hipRTC compiles the AMD kernels with no GPU. Debian's is too old, so it comes from conda-forge.
install_hiprtc() {
  [[ -z ${ROCM_PATH:-} ]] || return 0
  if install_conda_packages "$venv/rocm" hip-runtime-amd=6.3.3 rocm-device-libs; then
    export ROCM_PATH=$venv/rocm
  else
    echo "The tests that need hipRTC will skip: install micromamba, or set ROCM_PATH."
  fi
}

# The loader and the libraries of the oldest system that manylinux_2_28 names: glibc 2.28, and the
# C++ runtime of GCC 7.
oldest_system=$venv/oldest-system
install_oldest_system() {
  install_conda_packages "$oldest_system" --no-deps \
    sysroot_linux-64=2.28 libgcc-ng=7.5 libstdcxx-ng=7.5 && return
  echo "glibc 2.28 comes from conda-forge: install micromamba." >&2
  exit 3
}
