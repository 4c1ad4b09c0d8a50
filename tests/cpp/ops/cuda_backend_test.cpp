// The CUDA back end as a guest in a process whose streams, contexts and captures belong to others.
#ifdef HEADRACE_WITH_CUDA

#include <future>
#include <thread>

#include "backends/cuda/handles.h"
#include "backends/registry.h"
#include "core/error.h"
#include "support/op_test.h"

namespace headrace::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

class Stream {
 public:
  Stream() {
    cudaStream_t stream = nullptr;
    cuda::check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
    stream_.reset(stream);
  }

  cudaStream_t get() const { return stream_.get(); }
  Queue queue() const { return {reinterpret_cast<uintptr_t>(get())}; }

 private:
  cuda::Owned<cudaStream_t, cudaStreamDestroy> stream_;
};

// Holds a stream's later work back until it is opened. It gives way in the end, so that a failing test does not hang.
class Gate {
 public:
  explicit Gate(const Stream& stream) : stream_(stream) {
    const auto wait = [](void* opened) { static_cast<std::future<void>*>(opened)->wait_for(std::chrono::seconds(30)); };
    cuda::check(cudaLaunchHostFunc(stream.get(), wait, &opened_), "holding a stream");
  }

  ~Gate() {
    open_.set_value();
    cudaStreamSynchronize(stream_.get());
  }

  Gate(const Gate&) = delete;
  Gate& operator=(const Gate&) = delete;

 private:
  const Stream& stream_;
  std::promise<void> open_;
  std::future<void> opened_ = open_.get_future();
};

class CudaBackendTest : public OpTest {
 protected:
  void SetUp() override {
    OpTest::SetUp();
    if (!device()) return;
    arena_ = backend().make_arena();
    arena_->resize(sizeof(int));
    // Loading a kernel may wait for the device, so it must not first happen behind a gate.
    write({}, 0);
  }

  void write(Queue queue, int value) const {
    backend().upload(queue, std::as_bytes(std::span(&value, 1)), arena_->base());
  }

  int read(Queue queue) const {
    int value = 0;
    backend().download(queue, arena_->base(), std::as_writable_bytes(std::span(&value, 1)));
    return value;
  }

 private:
  std::unique_ptr<Arena> arena_;
};
HEADRACE_TEST_ON(CudaBackendTest, {"cuda"}, {DType::kFloat32});

TEST_P(CudaBackendTest, SmallUploadsDoNotWaitAndKeepTheirOrderAcrossStreams) {
  const Stream first;
  const Stream second;
  {
    const Gate gate(first);
    write(first.queue(), 1);
    write(second.queue(), 2);
    EXPECT_EQ(cudaStreamQuery(first.get()), cudaErrorNotReady);
    EXPECT_EQ(cudaStreamQuery(second.get()), cudaErrorNotReady);
  }
  EXPECT_EQ(read({}), 2);
}

TEST_P(CudaBackendTest, WorksAfterTheLastStreamIsDestroyed) {
  write(Stream().queue(), 3);
  EXPECT_EQ(read({}), 3);
}

TEST_P(CudaBackendTest, LeavesAThreadWithoutAContextAsItWas) {
  const auto get_current = HEADRACE_DRIVER_FUNCTION(cuCtxGetCurrent);
  std::jthread([&] {
    write({}, 4);
    EXPECT_EQ(read({}), 4);
    CUcontext context = nullptr;
    EXPECT_EQ(get_current(&context), CUDA_SUCCESS);
    EXPECT_EQ(context, nullptr);
  }).join();
}

TEST_P(CudaBackendTest, RefusesToJoinTheCallersCaptureAndLeavesItWhole) {
  const Stream stream;
  ASSERT_EQ(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeGlobal), cudaSuccess);
  EXPECT_THAT([&] { write(stream.queue(), 5); }, ThrowsMessage<DeviceError>(HasSubstr("outside the capture")));
  cudaGraph_t graph = nullptr;
  ASSERT_EQ(cudaStreamEndCapture(stream.get(), &graph), cudaSuccess);
  cudaGraphDestroy(graph);
  write(stream.queue(), 6);
  EXPECT_EQ(read(stream.queue()), 6);
}

TEST_P(CudaBackendTest, NamesAMissingGpuAndLeavesNoError) {
  EXPECT_THAT([] { open_device("cuda:999"); }, ThrowsMessage<DeviceError>(HasSubstr(R"(There is no GPU "cuda:999")")));
  EXPECT_EQ(cudaGetLastError(), cudaSuccess);
}

}  // namespace
}  // namespace headrace::testing

#endif  // HEADRACE_WITH_CUDA
