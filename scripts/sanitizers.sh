# Sourced by ./test: builds the C++ tests with sanitizers, each in a folder of its own, and runs them on the CPU.
# shellcheck shell=bash

# test_sanitized SANITIZERS, as for -fsanitize=
test_sanitized() {
  local folder=$build/${1%%,*}
  say "== C++ tests with -fsanitize=$1"
  cmake --log-level=WARNING -G Ninja -S "$root" -B "$folder" -DHEADRACE_SANITIZE="$1" -DHEADRACE_TESTS=ON \
    -DHEADRACE_CUDA=OFF -DHEADRACE_VULKAN=OFF -DPython_EXECUTABLE="$venv/bin/python" >/dev/null || return
  ninja -C "$folder" -j "$(compiler_jobs)" headrace_{engine,op,speech,spill}_tests >&2 || return
  # Tensors of over 2^31 elements leave no room for shadow memory. Without address randomisation, because
  # ThreadSanitizer before GCC 14 cannot start under as much of it as recent kernels use.
  GTEST_BRIEF=1 GTEST_FILTER='-*cuda*:*Cuda*:*vulkan*:PastTwoBillion*' UBSAN_OPTIONS=print_stacktrace=1 \
    setarch --addr-no-randomize ctest --test-dir "$folder" --output-on-failure --no-tests=error
}
