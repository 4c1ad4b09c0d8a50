// Iota, and the gather of table rows, in words of up to 16 bytes. Both are small, and bound by the time of a launch.
#include "backends/cuda/indexing.cuh"
#include "backends/cuda/kernel_factories.h"
#include "backends/cuda/lambda_kernel.h"

namespace headrace::cuda {
namespace {

__global__ void __launch_bounds__(kItemThreads) iota(int64_t length, int64_t* result) {
  begin_kernel();
  if (thread_number() < length) result[thread_number()] = thread_number();
}

// In words.
struct GatherSizes {
  Divisor width;
  int64_t count, entries, table_stride, result_stride;
};

template <class Word>
__global__ void __launch_bounds__(kItemThreads)
    gather(GatherSizes sizes, const Word* table, const int64_t* indices, Word* result, IndexFault* fault) {
  begin_kernel();
  int64_t row = thread_number();
  const int64_t column = sizes.width.divide(row);
  if (row >= sizes.count) return;
  const int64_t index = indices[row];
  const bool inside = index >= 0 && index < sizes.entries;
  result[row * sizes.result_stride + column] = inside ? table[index * sizes.table_stride + column] : Word{};
  // If several are outside, any one of them may be reported.
  if (!inside && column == 0) *fault = {index, sizes.entries};
}

}  // namespace

std::unique_ptr<Kernel> prepare(const Iota& op, const KernelSpec& /*spec*/, const DeviceInfo& /*device*/) {
  return make_kernel("iota", [length = op.length](const Launch& launch) {
    launch_kernel(iota, blocks_for(length), kItemThreads, 0, stream_of(launch.queue), length,
                  static_cast<int64_t*>(launch.result));
  });
}

std::unique_ptr<Kernel> prepare(const Gather& /*op*/, const KernelSpec& spec, IndexFault* fault) {
  const int64_t bytes = std::min(word_bytes(*spec.operands[Gather::kTable]), word_bytes(spec.result));
  const Layout table = in_words(*spec.operands[Gather::kTable], bytes);
  const Layout result = in_words(spec.result, bytes);
  const GatherSizes sizes{Divisor(result.shape[1]), result.shape[0], table.shape[0], table.strides[0],
                          result.strides[0]};
  return dispatch_word(bytes, [&]<class Word>(Word) {
    return make_kernel("gather", [=](const Launch& launch) {
      launch_kernel(gather<Word>, blocks_for(sizes.count * sizes.width.value()), kItemThreads, 0,
                    stream_of(launch.queue), sizes, static_cast<const Word*>(launch.operands[Gather::kTable]),
                    static_cast<const int64_t*>(launch.operands[Gather::kIndices]), static_cast<Word*>(launch.result),
                    fault);
    });
  });
}

}  // namespace headrace::cuda
