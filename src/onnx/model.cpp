#include "headrace/model.h"

#include <fmt/format.h>

#include <mutex>
#include <random>

#include "backends/registry.h"
#include "onnx/host.h"
#include "onnx/interpreter.h"
#include "onnx/operator.h"
#include "onnx/reader.h"

namespace headrace {
namespace {

using onnx::Tensor;

constexpr int kMostThreads = 1024;

onnx::Interpreter load(const std::filesystem::path& file, const ModelOptions& options) {
  if (options.threads < 0 || options.threads > kMostThreads) {
    throw Error(fmt::format("threads is {}. Give 1 to {}, or 0 for the default.", options.threads, kMostThreads));
  }
  if (options.host_elements < 0 || options.host_elements > onnx::kMostElements) {
    throw Error(fmt::format("host_elements is {}. Give 0 to 2^40.", options.host_elements));
  }
  open_device(options.device);  // A wrong name should not wait for the weights.
  try {
    return {onnx::read_network(file), options};
  } catch (const OutOfMemoryError&) {
    throw;
  } catch (const DeviceError&) {
    throw;
  } catch (const std::runtime_error& error) {
    const std::string_view cause = error.what();
    if (cause.starts_with(file.string() + " ")) throw;
    throw Error(fmt::format("{} cannot be loaded. {}", file.string(), cause));
  }
}

std::string describe(const TensorInfo& info) {
  std::string text = fmt::format("\"{}\" ({}", onnx::printable(info.name), name_of(info.dtype));
  if (!info.shape) return text + ")";
  std::vector<std::string> sizes;
  for (const int64_t size : *info.shape) sizes.push_back(size == TensorInfo::kAnySize ? "any" : std::to_string(size));
  return fmt::format("{}[{}])", text, fmt::join(sizes, ", "));
}

std::string describe(const std::vector<TensorInfo>& infos) {
  std::string text;
  for (const TensorInfo& info : infos) text += (text.empty() ? "" : ", ") + describe(info);
  return infos.empty() ? "no inputs" : text;
}

// It shows the array's own memory, but for truth values, which must be 0 or 1.
Tensor checked_input(const Array& array, const TensorInfo& info) {
  Tensor tensor(array.dtype, onnx::Dims(array.shape), /*from_data=*/true);
  const auto fits = [](int64_t size, int64_t wanted) { return wanted == size || wanted == TensorInfo::kAnySize; };
  if (array.dtype != info.dtype || (info.shape && !std::ranges::equal(array.shape, *info.shape, fits))) {
    throw ShapeError(fmt::format("The input {} was given {}.", describe(info), to_string(tensor)));
  }
  if (std::ssize(array.bytes) != tensor.elements() * size_bytes(array.dtype)) {
    throw ShapeError(
        fmt::format("The input {} was given {} bytes for {}.", describe(info), array.bytes.size(), to_string(tensor)));
  }
  if (tensor.elements() == 0) return Tensor::allocate(array.dtype, tensor.shape());
  tensor->strides = contiguous_strides(tensor.shape());
  tensor->storage = std::make_shared<onnx::Storage>();
  tensor->storage->bytes = std::ssize(array.bytes);
  tensor->storage->host = const_cast<std::byte*>(array.bytes.data());  // Nothing writes to a Storage.
  if (array.dtype != DType::kBool) return tensor;
  tensor->dtype = DType::kUInt8;
  return onnx::host::cast(tensor, DType::kBool);
}

Array to_array(const Tensor& tensor) {
  const Tensor packed = onnx::host::contiguous(tensor);
  const std::byte* bytes = packed.data();
  return {tensor.dtype(), tensor.shape().vector(), {bytes, bytes + tensor.elements() * size_bytes(tensor.dtype())}};
}

}  // namespace

struct Model::State {
  ModelOptions options;
  onnx::Interpreter interpreter;
  std::mt19937_64 seeds{std::random_device()()};
  mutable std::recursive_mutex mutex;  // A poll may ask for the statistics.

  State(const std::filesystem::path& file, const ModelOptions& options)
      : options(options), interpreter(load(file, options)) {}

  std::vector<Tensor> inputs_from(const Arrays& arrays) const {
    const std::vector<TensorInfo>& wanted = interpreter.network().inputs;
    for (const auto& [name, array] : arrays) {
      if (std::ranges::count(wanted, name, &TensorInfo::name) > 0) continue;
      throw ShapeError(
          fmt::format("The model has no input \"{}\". It takes {}.", onnx::printable(name), describe(wanted)));
    }
    std::vector<Tensor> tensors;
    for (const TensorInfo& info : wanted) {
      const auto found = arrays.find(info.name);
      if (found == arrays.end()) {
        throw ShapeError(fmt::format("The input \"{}\" is missing. The model takes {}.", onnx::printable(info.name),
                                     describe(wanted)));
      }
      tensors.push_back(checked_input(found->second, info));
    }
    return tensors;
  }

  Arrays run(const Arrays& arrays, std::optional<uint64_t> seed, const onnx::Session::Watch& watch) {
    // A nested run would wait for planners, and those for the device that this thread holds.
    static thread_local bool is_running = false;
    if (is_running) throw Error("A model was called from inside a run, by a poll or a signal handler.");
    const std::scoped_lock lock(mutex);
    is_running = true;
    const std::unique_ptr<State, void (*)(State*)> done(this, [](State* state) {
      state->interpreter.session().end_run();
      is_running = false;
    });
    const CpuThreads threads(options.threads);
    interpreter.session().begin_run(watch);
    const std::vector<Tensor> tensors = interpreter.run(inputs_from(arrays), seed ? *seed : seeds());
    Arrays outputs;
    for (size_t i = 0; i < tensors.size(); ++i) outputs[interpreter.network().outputs[i].name] = to_array(tensors[i]);
    return outputs;
  }
};

Model::Model(const std::filesystem::path& file, const ModelOptions& options)
    : state_(std::make_unique<State>(file, options)) {}
Model::~Model() = default;
Model::Model(Model&&) noexcept = default;
Model& Model::operator=(Model&&) noexcept = default;

const std::vector<TensorInfo>& Model::inputs() const { return state_->interpreter.network().inputs; }
const std::vector<TensorInfo>& Model::outputs() const { return state_->interpreter.network().outputs; }
const std::map<std::string, std::string>& Model::metadata() const { return state_->interpreter.network().metadata; }
const std::string& Model::device() const { return state_->options.device; }

ModelStatistics Model::statistics() const {
  const std::scoped_lock lock(state_->mutex);
  state_->interpreter.session().await_launcher();
  return state_->interpreter.session().statistics;
}

Model::Arrays Model::run(const Arrays& inputs, const RunOptions& options) {
  return state_->run(inputs, options.seed, {.poll = options.poll});
}

std::vector<KernelTime> Model::profile(const Arrays& inputs, int repeats) {
  if (repeats < 1) throw Error(fmt::format("repeats is {}. Give at least 1.", repeats));
  std::vector<KernelTime> times;
  state_->run(inputs, 0, {.times = &times, .repeats = repeats});
  return times;
}

std::vector<std::string> Model::supported_ops() { return onnx::operator_names(); }

}  // namespace headrace
