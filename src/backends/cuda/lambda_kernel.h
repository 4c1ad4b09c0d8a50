// A Kernel made of a name and a function, for those whose state is only their arguments.
#pragma once

#include <functional>

#include "runtime/backend.h"

namespace headrace::cuda {

class LambdaKernel final : public Kernel {
 public:
  using Function = std::function<void(const Launch&)>;

  LambdaKernel(std::string_view name, int64_t scratch_bytes, Function function)
      : name_(name), scratch_bytes_(scratch_bytes), function_(std::move(function)) {}

  std::string_view name() const override { return name_; }
  int64_t scratch_bytes() const override { return scratch_bytes_; }
  void launch(const Launch& launch) const override { function_(launch); }

 private:
  std::string_view name_;
  int64_t scratch_bytes_;
  Function function_;
};

// `name` must outlive the kernel, as a literal does.
inline std::unique_ptr<Kernel> make_kernel(std::string_view name, LambdaKernel::Function function,
                                           int64_t scratch_bytes = 0) {
  return std::make_unique<LambdaKernel>(name, scratch_bytes, std::move(function));
}

}  // namespace headrace::cuda
