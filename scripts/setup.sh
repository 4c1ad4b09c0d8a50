# Sourced by ./run, ./test and .ci/run: makes .venv and builds in build/, skipping whatever is up to date.
# Progress goes to standard error, since standard output belongs to the command that follows.
# shellcheck shell=bash

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv
build=$root/build
cuda_packages=$venv/cuda
vulkan_packages=$venv/vulkan

say() { printf '%s\n' "$*" >&2; }
stop() { say "headrace: $*"; exit 1; }
have() { command -v "$1" >/dev/null; }
has_gpu() { have nvidia-smi && [[ $(nvidia-smi -L 2>/dev/null) == GPU* ]]; }

# Fails, and never asks for a password, where it may not install. Standard input is left for `./run speak`.
apt_install() {
  local as_root=(env DEBIAN_FRONTEND=noninteractive)
  have apt-get || return 1
  if ((EUID != 0)); then
    sudo -n true 2>/dev/null || return 1
    as_root=(sudo -n "${as_root[@]}")
  fi
  say "Installing with apt: $*"
  "${as_root[@]}" apt-get update -qq </dev/null >&2 || true
  "${as_root[@]}" apt-get install -y -qq --no-install-recommends "$@" </dev/null >&2
}

require_packages() {
  apt_install "$@" || stop "this needs $*. On Debian or Ubuntu: sudo apt-get install $*"
}

missing_packages() {
  local package
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || echo "$package"
  done
}

pip_install() {
  "$venv/bin/python" -m pip install --quiet --no-compile --disable-pip-version-check "$@" >&2
}

find_python() {
  local python
  for python in "${PYTHON:-python3}" python3.{14,13,12,11,10}; do
    if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null; then
      echo "$python"
      return
    fi
  done
  return 1
}

prepare_system() {
  local python libraries
  have "${CXX:-c++}" || require_packages g++
  find_python >/dev/null || apt_install python3 || true
  python=$(find_python) || stop "this needs Python 3.10 or later. Install it, or name it in PYTHON."
  "$python" -c 'import ensurepip' 2>/dev/null || require_packages python3-venv
  "$python" -c 'import os, sys, sysconfig; sys.exit(not os.path.exists(sysconfig.get_path("include") + "/Python.h"))' ||
    require_packages python3-dev
  mapfile -t libraries < <(missing_packages libfmt-dev libhwy-dev libgtest-dev libgmock-dev \
    libprotozero-dev libsndfile1-dev libutf8proc-dev nlohmann-json3-dev)
  if ((${#libraries[@]})) && ! apt_install "${libraries[@]}"; then
    say "CMake will download and build the C++ libraries that it does not find installed."
    have git || require_packages git
  fi
  [[ -x $venv/bin/python ]] || "$python" -m venv "$venv"
  "$venv/bin/python" -m pip --version >/dev/null 2>&1 || "$venv/bin/python" -m ensurepip >/dev/null
}

# What speech needs at run time. Without them the rest works, and `headrace speak` says how to install them.
provide_speech_programs() {
  local packages=()
  have "${HEADRACE_ESPEAK:-espeak-ng}" || packages+=(espeak-ng)
  [[ $(PATH=$PATH:/sbin ldconfig -p 2>/dev/null) == *libsndfile.so.1* ]] || packages+=(libsndfile1)
  ((${#packages[@]} == 0)) || apt_install "${packages[@]}" || true
}

# Installs the package's dependencies with one extra of pyproject.toml, and links .venv to python/.
install_python_packages() {
  local stamp=$venv/installed-$1 wanted build_needs
  wanted="$root $(cksum <"$root/pyproject.toml")"
  [[ -f $stamp && $(<"$stamp") == "$wanted" ]] && return
  [[ -x $venv/bin/headrace ]] || say "Setting up Headrace in $venv; on 2 cores this takes about 10 minutes, once."
  if [[ $1 != speech && $1 != release && $1 != lint ]] && ! compgen -G "$venv/lib/python*/site-packages/torch" >/dev/null; then
    say "  Download: about 3 GB from PyPI (PyTorch, its CUDA libraries, diffusers); 7 GB on disk."
    say "  The default model, stabilityai/sd-turbo, is 2.6 GB more, fetched when first used."
    say "  Memory: 2 GB for each compiler job; that model needs 8 GB of RAM, or 4 GB on a GPU."
  fi
  prepare_system
  say "Installing Python packages ($1)"
  mapfile -t build_needs < <(sed -n '/^requires = \[/,/^]/s/^  "\(.*\)",$/\1/p' "$root/pyproject.toml")
  # DeepSpeed, which the tests use, has no wheel, and older setuptools cannot make one.
  pip_install 'pip>=23.1' 'setuptools>=70.1' 'cmake>=3.25' ninja "${build_needs[@]}"
  # No CMake here: build_native makes the extension, in the tree that the C++ tests share.
  pip_install --no-build-isolation --config-settings={wheel.cmake=false,wheel.platlib=true} --editable "$root[$1]"
  # The tests use only its model, which needs none of its text front end's many packages.
  [[ $1 != *test* ]] || pip_install --no-deps 'kokoro==0.9.4'
  echo "$wanted" >"$stamp"
}

# Prints the path of an nvcc, installing NVIDIA's Python packages where the system has none.
provide_nvcc() {
  local nvcc driver packaged=$cuda_packages/nvidia/cu13/bin/nvcc
  for nvcc in "${CUDACXX:-nvcc}" "${CUDA_HOME:-/usr/local/cuda}/bin/nvcc" "$packaged"; do
    # CMakeLists.txt says why 12.4 is the oldest.
    if [[ $("$nvcc" --version 2>/dev/null) =~ release\ ([0-9]+)\.([0-9]+) ]] &&
      ((BASH_REMATCH[1] * 100 + BASH_REMATCH[2] >= 1204)); then
      command -v "$nvcc"
      return
    fi
  done
  local remedy="Install the CUDA toolkit (12.4 or later) and put nvcc on PATH, or set HEADRACE_CUDA=OFF for the CPU alone."
  if has_gpu; then
    driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader)
    ((${driver%%.*} >= 580)) ||
      stop "there is no nvcc, and NVIDIA's compiler packages need driver 580 or later, not ${driver%%.*}. $remedy"
  fi
  say "There is no nvcc: downloading NVIDIA's compiler packages (110 MB)"
  # In a folder of their own, so that they cannot replace the CUDA runtime that torch chose.
  pip_install --upgrade --no-deps --target "$cuda_packages" \
    nvidia-{cuda-nvcc,cuda-crt,cuda-cccl,cuda-runtime,nvvm}=='13.0.*' ||
    stop "NVIDIA's compiler packages could not be installed. $remedy"
  # nvcc looks for its libraries in lib64.
  ln -sfn lib "$cuda_packages/nvidia/cu13/lib64"
  echo "$packaged"
}

# Installs programs from conda-forge in .venv, if the machine has a client for it.
conda_install() {
  local client verb=create
  client=$(command -v micromamba || command -v mamba || command -v conda) || return 1
  [[ ! -d $vulkan_packages/conda-meta ]] || verb=install
  say "Installing from conda-forge: $*"
  "$client" "$verb" --quiet --yes --prefix "$vulkan_packages" --override-channels --channel conda-forge "$@" </dev/null >&2
}

# Prints the path of a shader compiler that knows cooperative matrices, which glslang does from release 13.
find_recent_glslang() {
  local glslang
  for glslang in "$vulkan_packages/bin/glslang" glslang glslangValidator; do
    if [[ $("$glslang" --version 2>/dev/null) =~ Glslang\ Version:\ [0-9]+:([0-9]+) ]] && ((BASH_REMATCH[1] >= 13)); then
      command -v "$glslang"
      return
    fi
  done
  return 1
}

# Tries once for what the Vulkan back end is built with. Whatever cannot be had, CMake does without, and says so.
provide_shader_compiler() {
  local stamp=$venv/tried-shader-compiler packages=()
  [[ ! -f $stamp ]] || return 0
  [[ -f /usr/include/vulkan/vulkan_core.h ]] || packages+=(libvulkan-dev)
  have glslang || have glslangValidator || packages+=(glslang-tools)
  if ((${#packages[@]})) && ! apt_install "${packages[@]}"; then
    conda_install glslang libvulkan-headers || true
  elif ! find_recent_glslang >/dev/null; then
    conda_install glslang || true
  fi
  touch "$stamp"
}

# Mesa's software driver and the validation layers. Debian 12's have no cooperative matrices, and conda-forge's do.
provide_vulkan_test_drivers() {
  local packages
  mapfile -t packages < <(missing_packages libvulkan1 mesa-vulkan-drivers vulkan-validationlayers)
  ((${#packages[@]} == 0)) || apt_install "${packages[@]}" || true
  compgen -G "$vulkan_packages/share/vulkan/icd.d/lvp_icd*" >/dev/null ||
    conda_install 'mesa-lavapipe>=26' vulkan-validation-layers || true
}

compiler_jobs() {
  local by_memory cores
  by_memory=$(awk '/^MemAvailable:/ { print int($2 / 2000000) }' /proc/meminfo)
  cores=$(env -u OMP_NUM_THREADS nproc)
  echo "${CMAKE_BUILD_PARALLEL_LEVEL:-$((by_memory < 1 ? 1 : by_memory < cores ? by_memory : cores))}"
}

# Builds one target. The CUDA back end is included where there is a GPU; HEADRACE_CUDA=ON or OFF overrides that.
build_native() {
  local cuda=${HEADRACE_CUDA:-$(has_gpu && echo ON || echo OFF)} nvcc glslang
  local options=(-G Ninja -S "$root" -B "$build" -DHEADRACE_PYTHON=ON -DHEADRACE_TESTS=ON -DHEADRACE_CUDA="$cuda"
    -DPython_EXECUTABLE="$venv/bin/python")
  [[ $cuda == ON || $cuda == OFF ]] || stop "HEADRACE_CUDA is '$cuda'; use ON or OFF."
  if [[ $cuda == ON ]]; then
    nvcc=$(provide_nvcc) || exit
    options+=(-DCMAKE_CUDA_COMPILER="$nvcc")
  fi
  provide_shader_compiler
  if glslang=$(find_recent_glslang || command -v glslang || command -v glslangValidator); then
    options+=(-DHEADRACE_GLSLANG="$glslang")
  fi
  if [[ ! -f $build/options || $(<"$build/options") != "${options[*]}" ]]; then
    say "Building Headrace (CUDA back end: $cuda)"
    cmake --fresh --log-level=WARNING "${options[@]}" >/dev/null || stop "CMake could not configure the build; see above."
    echo "${options[*]}" >"$build/options"
  fi
  # Silent when there is nothing to compile.
  ninja -C "$build" -j "$(compiler_jobs)" "$1" | sed -u '/^ninja: \(Entering\|no work\)/d; /Re-checking globbed/d' >&2
  # Python would prefer an extension that was built for one of its versions alone.
  rm -f "$root"/python/headrace/_core.cpython-*.so
  cmake --install "$build" --component python --prefix "$root/python" >/dev/null
}

[[ $(uname -s) == Linux ]] ||
  stop "Headrace runs on Linux only: it has not been built or tested on Windows or macOS. On Windows, use WSL 2."
export PATH=$venv/bin:$PATH
