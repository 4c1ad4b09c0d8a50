# Sourced by ./test: runs the C++ tests on the best Vulkan device, under the validation layers, which must stay silent.
# shellcheck shell=bash

# vulkan_tests PROGRAM FILTER [NAME=VALUE ...]
vulkan_tests() {
  local log=$build/vulkan.log
  say "Vulkan: $1 $2 ${*:3}"
  env VK_INSTANCE_LAYERS=VK_LAYER_KHRONOS_validation VK_KHRONOS_VALIDATION_VALIDATE_SYNC=true \
    VK_LAYER_ENABLES=VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT "${@:3}" \
    "$build/tests/cpp/headrace_$1_tests" --gtest_brief=1 --gtest_filter="$2" 2>&1 | tee "$log" || return
  ! grep -q 'VUID-\|SYNC-HAZARD' "$log" || { say "The validation layers complained."; return 1; }
}

# With `all`, the whole op suite under each set of limits. A software driver takes seconds to compile each shader, so
# otherwise it gets float32, less two tests of huge grids, and a part of the rest.
test_vulkan() {
  [[ -x $build/tests/cpp/headrace_vulkan_tests ]] || { [[ ${HEADRACE_REQUIRE_VULKAN-} != 1 ]]; return; }
  local status=0 usual='*vulkan*' limited='*vulkan*' on_matrices='*vulkan*' matrix_driver=() networks=60
  local small=shared=32768,threads=256,accumulators=32,groups=7,flops=100000000,units=1
  if [[ $1 != all ]]; then
    usual='*vulkan_float32:Movement*vulkan*:Elementwise*vulkan*:Image*vulkan*:*.AwkwardChannels/vulkan*'
    usual+='-*.GroupNormAtAwkwardSizes*:*.MatMulWithMoreMatrices*'
    networks=3
    limited='*.AwkwardChannels/vulkan_float32:BackendTest*vulkan*'
    on_matrices='*.AwkwardChannels/vulkan_bfloat16:*.NanStaysInItsQueryOrHead/vulkan_float16'
  fi
  if [[ $1 != all && -d $vulkan_packages/share/vulkan/icd.d ]]; then
    matrix_driver=(VK_DRIVER_FILES="$(echo "$vulkan_packages"/share/vulkan/icd.d/lvp_icd*)"
      VK_LAYER_PATH="$vulkan_packages/share/vulkan/explicit_layer.d" LD_LIBRARY_PATH="$vulkan_packages/lib")
  fi
  vulkan_tests vulkan '*' || status=1
  vulkan_tests engine 'RandomNetwork*vulkan*' HEADRACE_RANDOM_NETWORKS="$networks" || status=1
  vulkan_tests op "$usual" || status=1
  vulkan_tests op "$limited" HEADRACE_VULKAN_LIMITS="$small,matrices=0" LP_NATIVE_VECTOR_WIDTH=512 || status=1
  vulkan_tests op "$on_matrices" HEADRACE_VULKAN_LIMITS="$small,narrow_sums=0,bfloat16=0" "${matrix_driver[@]}" || status=1
  return "$status"
}
