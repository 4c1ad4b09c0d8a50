// Teams: neighbouring threads of a block that reduce one row together, always in the same order.
#pragma once

#include "backends/cuda/indexing.cuh"

namespace headrace::cuda {

// The block of kernels that work in teams, and so the largest team.
constexpr int kTeamBlockThreads = 256;

// The smallest team, a power of two, in which no thread has more than `items_in_thread` items, or else the largest.
inline int team_size_for(int64_t items, int64_t items_in_thread) {
  return static_cast<int>(
      std::min<uint64_t>(std::bit_ceil<uint64_t>(ceil_div(items, items_in_thread)), kTeamBlockThreads));
}

template <class Value>
__device__ __forceinline__ Value exchange_with_lane(Value value, int lane_mask) {
  uint32_t words[sizeof(Value) / 4];
  memcpy(words, &value, sizeof value);
  for (uint32_t& word : words) word = __shfl_xor_sync(kWholeWarp, word, lane_mask);
  memcpy(&value, words, sizeof value);
  return value;
}

// Across aligned sets of `lanes` lanes, or the whole warp if that is fewer. `combine` is commutative.
template <class Value, class Combine>
__device__ __forceinline__ Value reduce_lanes(Value value, int lanes, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance < lanes) value = combine(value, exchange_with_lane(value, distance));
  }
  return value;
}

struct Plus {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

class Team {
 public:
  __device__ explicit Team(int size) : size_(size) {}

  __device__ int size() const { return size_; }
  __device__ int member() const { return threadIdx.x & (size_ - 1); }
  // Among the teams of the whole grid.
  __device__ int64_t number() const { return thread_number() >> (__ffs(size_) - 1); }

  // Every thread of the block calls this, and gets its own team's result.
  template <class Value, class Combine>
  __device__ __forceinline__ Value reduce(Value value, Combine combine) const {
    value = reduce_lanes(value, size_, combine);
    if (size_ <= kWarpSize) return value;
    __shared__ Value of_warp[kTeamBlockThreads / kWarpSize];
    // The previous call may still be reading.
    __syncthreads();
    if (threadIdx.x % kWarpSize == 0) of_warp[threadIdx.x / kWarpSize] = value;
    __syncthreads();
    const int warps = size_ / kWarpSize;
    return reduce_lanes(of_warp[(threadIdx.x - member()) / kWarpSize + (threadIdx.x & (warps - 1))], warps, combine);
  }

  __device__ float sum(float value) const { return reduce(value, Plus{}); }

 private:
  int size_;
};

// Runs `kernel(arguments...)` with a team of `team_size` for each of `rows` rows.
template <class... Parameters, class... Arguments>
void launch_teams(void (*kernel)(Parameters...), int64_t rows, int team_size, Queue queue,
                  const Arguments&... arguments) {
  launch_kernel(kernel, blocks_for(rows * team_size, kTeamBlockThreads), kTeamBlockThreads, 0, stream_of(queue),
                arguments...);
}

}  // namespace headrace::cuda
