// Runs an ONNX file on the CPU or a GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "headrace/dtype.h"
#include "headrace/error.h"
#include "headrace/export.h"

namespace headrace {

template <class T>
constexpr DType dtype_of() = delete;
template <>
constexpr DType dtype_of<float>() {
  return DType::kFloat32;
}
template <>
constexpr DType dtype_of<int64_t>() {
  return DType::kInt64;
}
template <>
constexpr DType dtype_of<int32_t>() {
  return DType::kInt32;
}
template <>
constexpr DType dtype_of<bool>() {
  return DType::kBool;
}

// A row-major tensor in host memory. Sizes may be 0.
struct Array {
  DType dtype = DType::kFloat32;
  std::vector<int64_t> shape;
  std::vector<std::byte> bytes;

  template <class T>
  static Array of(std::span<const T> values, std::vector<int64_t> shape) {
    const auto bytes = std::as_bytes(values);
    return {dtype_of<T>(), std::move(shape), {bytes.begin(), bytes.end()}};
  }

  template <class T>
  std::span<const T> values() const {
    if (dtype != dtype_of<T>()) {
      throw Error("The array holds " + std::string(name_of(dtype)) + ", not " + std::string(name_of(dtype_of<T>())) +
                  ".");
    }
    return {reinterpret_cast<const T*>(bytes.data()), bytes.size() / sizeof(T)};
  }
};

// An input or output, as the file declares it.
struct TensorInfo {
  static constexpr int64_t kAnySize = -1;
  std::string name;
  DType dtype = DType::kFloat32;
  std::optional<std::vector<int64_t>> shape;  // Empty if the file leaves even the rank open.
};

struct ModelOptions {
  static constexpr int64_t kHostElements = 32768;
  std::string device = "cpu";  // "cpu", "cuda" or "cuda:N".
  int threads = 0;             // On the CPU. 0 leaves the choice to OpenMP: OMP_NUM_THREADS, or one for each core.
  // Lets a GPU round the operands of float32 products to TF32: several times faster, with errors near 1e-3.
  bool allow_tf32 = false;
  // Light ops on at most this many elements are done on the calling thread, if their operands are there.
  int64_t host_elements = kHostElements;
};

struct RunOptions {
  // For the model's random ops. The same seed and inputs give the same result; with none, each run differs.
  std::optional<uint64_t> seed;
  // Called between kernels, on the calling thread. It cancels the run by throwing, and the model stays usable.
  std::function<void()> poll;
};

// Totals since the model was loaded.
struct ModelStatistics {
  int64_t runs = 0;
  int64_t plans = 0;       // Built, each for one stretch of the model at one size.
  int64_t kernels = 0;     // Launched or replayed.
  int64_t read_backs = 0;  // Waits for a value that the rest of a run needed on the host.
  int64_t weight_bytes = 0;
  int64_t arena_bytes = 0;  // The most working memory that a run has needed.
  // The calling thread's time. The rest of a run goes to walking the model's nodes.
  double planning_seconds = 0;
  double launching_seconds = 0;  // On the CPU this is the kernels' own time.
  double waiting_seconds = 0;    // For a GPU.
};

struct KernelTime {
  std::string kernel;
  std::string operands;
  double seconds = 0;
};

class HEADRACE_API Model {
 public:
  using Arrays = std::map<std::string, Array, std::less<>>;

  // Throws Error if the file is not a sound ONNX model or uses ops that are not supported, which it lists, and
  // DeviceError if the device cannot be had.
  explicit Model(const std::filesystem::path& file, const ModelOptions& options = {});
  ~Model();
  Model(Model&&) noexcept;
  Model& operator=(Model&&) noexcept;

  const std::vector<TensorInfo>& inputs() const;
  const std::vector<TensorInfo>& outputs() const;
  const std::map<std::string, std::string>& metadata() const;
  const std::string& device() const;
  ModelStatistics statistics() const;

  // Every output, by name. Safe to call from several threads; runs take turns.
  Arrays run(const Arrays& inputs, const RunOptions& options = {});
  // Runs the model, and times each kernel alone as the mean of `repeats` launches.
  std::vector<KernelTime> profile(const Arrays& inputs, int repeats = 3);

  // The ONNX ops that a model may use, in alphabetical order.
  static std::vector<std::string> supported_ops();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace headrace
