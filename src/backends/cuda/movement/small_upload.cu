#include <algorithm>

#include "backends/cuda/launch.cuh"
#include "backends/cuda/movement/small_upload.h"

namespace headrace::cuda {
namespace {

// One for each thread of the largest block.
constexpr size_t kPacketBytes = 1024;

struct Packet {
  std::byte bytes[kPacketBytes];
};

__global__ void write_packet(const __grid_constant__ Packet packet, std::byte* to) {
  begin_kernel();
  to[threadIdx.x] = packet.bytes[threadIdx.x];
}

}  // namespace

void upload_small(cudaStream_t stream, std::span<const std::byte> from, void* to) {
  for (size_t done = 0; done < from.size(); done += kPacketBytes) {
    const size_t bytes = std::min(kPacketBytes, from.size() - done);
    Packet packet{};
    std::copy_n(&from[done], bytes, packet.bytes);
    launch_kernel(write_packet, 1, bytes, 0, stream, packet, static_cast<std::byte*>(to) + done);
  }
}

}  // namespace headrace::cuda
