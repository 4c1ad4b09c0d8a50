#include "backends/cuda/cuda_backend.h"

#include <fmt/core.h>

#include <utility>

#include "backends/cuda/arena.h"
#include "backends/cuda/attention/gradient.h"
#include "backends/cuda/gradients/gradients.h"
#include "backends/cuda/kernel_factories.h"
#include "backends/cuda/movement/small_upload.h"
#include "backends/cuda/products/product_sum.h"
#include "core/capture_lock.h"
#include "core/error.h"

namespace headrace {
namespace cuda {
namespace {

// The products take any number. This many hold the 140 cross-attention keys and values of an SDXL step.
constexpr int64_t kMostGroupedLinears = 160;

using OwnedStream = Owned<cudaStream_t, cudaStreamDestroy>;
using OwnedEvent = Owned<cudaEvent_t, cudaEventDestroy>;
using OwnedGraph = Owned<cudaGraph_t, cudaGraphDestroy>;

class GraphRecording final : public Recording {
 public:
  GraphRecording(const Context& context, cudaGraph_t graph) : context_(context) {
    cudaGraphExec_t executable = nullptr;
    check(cudaGraphInstantiate(&executable, graph, 0), "building a CUDA graph");
    executable_.reset(executable);
  }

  // The driver keeps a graph that is still queued until it has run.
  ~GraphRecording() override {
    const Context::Scope scope(context_);
    executable_.reset();
  }

  GraphRecording(const GraphRecording&) = delete;
  GraphRecording& operator=(const GraphRecording&) = delete;

  void replay(Queue queue) const override {
    check(cudaGraphLaunch(executable_.get(), stream_of(queue)), "replaying a CUDA graph");
  }

 private:
  Context context_;
  Owned<cudaGraphExec_t, cudaGraphExecDestroy> executable_;
};

// A graph of the caller's would keep addresses in an arena that shrinks when it likes.
void reject_capture(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(stream, &status), "inspecting the caller's stream");
  if (status != cudaStreamCaptureStatusNone) {
    throw DeviceError(
        "An accelerated model cannot run inside a CUDA graph capture, and replays graphs of its own. Call it outside "
        "the capture, or restore it first.");
  }
}

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(int index) : device_(query_device(index)), context_(index) {
    const Context::Scope scope(context_);
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
    recording_stream_.reset(stream);
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
    submitted_.reset(event);
    void* fault = nullptr;
    check(cudaHostAlloc(&fault, sizeof(IndexFault), cudaHostAllocMapped), "allocating pinned memory");
    fault_.reset(new (fault) IndexFault);
    check(cudaHostGetDevicePointer(&fault, fault_.get(), 0), "mapping pinned memory");
    fault_on_device_ = static_cast<IndexFault*>(fault);
  }

  std::string description() const override {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, device_.index), "reading the GPU's name");
    return fmt::format("{} ({})", properties.name, device_.hopper ? "sm_90a" : "sm_80");
  }

  Capabilities capabilities() const override {
    const auto has_kernel = [](const Op& op, OperandTypes operands) {
      return std::visit([&](const auto& it) { return cuda::has_kernel(it, operands); }, op);
    };
    return {.records = true,
            .has_fp8 = device_.has_fp8(),
            .scales_linears = device_.hopper,
            .max_grouped_linears = kMostGroupedLinears,
            .has_kernel = has_kernel};
  }

  std::unique_ptr<Arena> make_arena() override { return make_device_arena(context_, device_.index); }

  std::unique_ptr<Kernel> prepare(const KernelSpec& spec) override {
    return std::visit(
        [&]<class T>(const T& op) -> std::unique_ptr<Kernel> {
          if constexpr (std::is_same_v<T, Gather>) {
            return cuda::prepare(op, spec, fault_on_device_);
          } else if constexpr (requires { cuda::prepare(op, spec, device_); }) {
            return cuda::prepare(op, spec, device_);
          } else {
            throw InternalError(fmt::format("The CUDA back end has no kernel for {}.", T::kName));
          }
        },
        spec.op);
  }

  // The event is recorded now and not when the queue changes, since by then the caller may have destroyed the stream.
  void submit(Queue queue, const std::function<void()>& work) override {
    const Context::Scope scope(context_);
    cudaStream_t stream = stream_of(queue);
    reject_capture(stream);
    check(cudaStreamWaitEvent(stream, submitted_.get()), "ordering work after earlier calls");
    try {
      work();
    } catch (...) {
      ignore(cudaEventRecord(submitted_.get(), stream));
      throw;
    }
    check(cudaEventRecord(submitted_.get(), stream), "marking the end of a call");
  }

  // The caller's stream may be the legacy default one, which cannot be captured. Thread-local mode leaves other threads
  // free to allocate meanwhile. One that waits for the whole GPU spoils the recording, and then there is none this
  // time.
  std::unique_ptr<Recording> record(const std::function<void(Queue)>& work) override {
    const auto lock = lock_out_captures();
    cudaStream_t stream = recording_stream_.get();
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "starting to record a CUDA graph");
    std::exception_ptr failure;
    try {
      work({reinterpret_cast<uintptr_t>(stream)});
    } catch (...) {
      failure = std::current_exception();
    }
    cudaGraph_t captured = nullptr;
    const cudaError_t status = cudaStreamEndCapture(stream, &captured);
    const OwnedGraph graph(captured);
    ignore(status);
    if (status == cudaErrorStreamCaptureInvalidated) return nullptr;
    if (failure) std::rethrow_exception(failure);
    check(status, "recording a CUDA graph");
    return std::make_unique<GraphRecording>(context_, graph.get());
  }

  void upload(Queue queue, std::span<const std::byte> from, void* to) override {
    if (from.size() > kLargestSmallUploadBytes) return copy_and_wait(queue, from.data(), to, from.size());
    submit(queue, [&] { upload_small(stream_of(queue), from, to); });
  }

  void download(Queue queue, const void* from, std::span<std::byte> to) override {
    copy_and_wait(queue, from, to.data(), to.size());
  }

  void synchronize(Queue queue) override {
    const Context::Scope scope(context_);
    check(cudaStreamSynchronize(stream_of(queue)), "running kernels");
    const IndexFault fault = std::exchange(*fault_, {});
    if (fault.entries != 0) {
      throw IndexError(fmt::format("Index {} is out of range for a table of {} entries. Use indices from 0 to {}.",
                                   fault.index, fault.entries, fault.entries - 1));
    }
  }

 private:
  void copy_and_wait(Queue queue, const void* from, void* to, size_t bytes) {
    submit(queue, [&] {
      check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_of(queue)), "copying to or from the GPU");
      check(cudaStreamSynchronize(stream_of(queue)), "waiting for a copy");
    });
  }

  DeviceInfo device_;
  Context context_;
  OwnedStream recording_stream_;
  OwnedEvent submitted_;
  Owned<IndexFault*, cudaFreeHost> fault_;
  IndexFault* fault_on_device_ = nullptr;
};

}  // namespace
}  // namespace cuda

std::unique_ptr<Backend> make_cuda_backend(int index) { return std::make_unique<cuda::CudaBackend>(index); }

}  // namespace headrace
