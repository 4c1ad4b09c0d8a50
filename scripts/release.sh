#!/usr/bin/env bash
# Makes dist/: the sdist, and from it the one wheel, which has every back end and suits other machines.
# It takes the nvcc in CUDACXX or on PATH. One of CUDA 12.8 or 12.9 gives a wheel for older drivers as well.
set -euo pipefail
source "$(dirname "$0")/setup.sh"
cd "$root"

install_python_packages release
provide_shader_compiler
nvcc=$(provide_nvcc)
glslang=$(find_recent_glslang) || stop "a release needs glslang 13 or later, for cooperative matrices."

work=$build/release
rm -rf dist "$work"/{source,plain}
mkdir -p "$work/source"
python -m build --sdist --no-isolation --outdir dist . >&2
tar -xmf dist/headrace-*.tar.gz -C "$work/source" --strip-components 1

# Code for sm_80 also runs on sm_86 and sm_89, and GPUs that are not listed compile its PTX.
CUDAARCHS='80;90-real;100-real;120-real' CUDACXX=$nvcc CMAKE_BUILD_PARALLEL_LEVEL=$(compiler_jobs) \
  python -m build --wheel --no-isolation --outdir "$work/plain" -Cbuild-dir=build \
  -Ccmake.define.HEADRACE_{PORTABLE,CUDA}=ON -Ccmake.define.HEADRACE_GLSLANG="$glslang" "$work/source" >&2

# Copies in the libraries that a machine may lack, but for two that must stay one of a kind in the process.
auditwheel repair --exclude libgomp.so.1 --exclude 'libdnnl.so.*' --wheel-dir dist "$work"/plain/*.whl >&2
ls dist/*
