// Owners of CUDA's handles. Releasing one ignores errors: at exit, or after a fault, there is nothing left to free.
#pragma once

#include <cuda.h>

#include <memory>
#include <type_traits>

#include "backends/cuda/device.h"

namespace headrace::cuda {

// Clears the runtime's last error, so that it cannot be blamed on a later call.
inline void ignore(cudaError_t status) {
  if (status != cudaSuccess) cudaGetLastError();
}

template <auto kRelease>
struct Releaser {
  template <class T>
  void operator()(T* handle) const noexcept {
    ignore(kRelease(handle));
  }
};

template <class Handle, auto kRelease>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Releaser<kRelease>>;

// The GPU's primary context, which PyTorch uses too.
class Context {
 public:
  explicit Context(int device_index);

  // Makes the context current on this thread until it ends. Going back with cudaSetDevice instead would create a
  // context, and take memory, on a GPU that the thread only had by default.
  class Scope {
   public:
    explicit Scope(const Context& context) noexcept;
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    const Context& context_;
    CUcontext previous_ = nullptr;
  };

 private:
  decltype(&cuCtxGetCurrent) get_current_;
  decltype(&cuCtxSetCurrent) set_current_;
  CUcontext primary_ = nullptr;
};

}  // namespace headrace::cuda

// The driver's function of this name, with its type.
#define HEADRACE_DRIVER_FUNCTION(name) reinterpret_cast<decltype(&(name))>(::headrace::cuda::driver_function(#name))
