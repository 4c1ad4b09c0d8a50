#include "backends/cuda/handles.h"

namespace headrace::cuda {

Context::Context(int device_index)
    : get_current_(HEADRACE_DRIVER_FUNCTION(cuCtxGetCurrent)), set_current_(HEADRACE_DRIVER_FUNCTION(cuCtxSetCurrent)) {
  const Scope restores_the_callers(*this);
  check(cudaSetDevice(device_index), "opening the GPU");
  get_current_(&primary_);
}

// These fail only once the driver has shut down, and then so does the next call that is checked.
Context::Scope::Scope(const Context& context) noexcept : context_(context) {
  context_.get_current_(&previous_);
  context_.set_current_(context_.primary_);
}

Context::Scope::~Scope() { context_.set_current_(previous_); }

}  // namespace headrace::cuda
