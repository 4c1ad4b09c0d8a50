// A team holds its row in registers while it finds the peak, so each element is read once: bound by memory.
#include "backends/cuda/fp8/round_rows.h"
#include "backends/cuda/fp8/units.cuh"
#include "backends/cuda/reductions/team.cuh"

namespace headrace::cuda {
namespace {

constexpr int kLanes = 8;
constexpr int kVectorsInThread = kLongestRoundedRow / kLanes / kTeamBlockThreads;

// x comes first, while the kernel that wrote it has left some of it in the cache.
template <class T>
__global__ void __launch_bounds__(kTeamBlockThreads, 3)
    round_rows(const __grid_constant__ Product product, int team_size, Fp8* to, __nv_bfloat16* units) {
  const Team team(team_size);
  const bool is_weight = team.number() >= product.rows;
  int64_t row = is_weight ? team.number() - product.rows : team.number();
  int index = 0;
#pragma unroll 1
  for (; is_weight && index + 1 < product.part_count && row >= product.parts[index].columns; ++index) {
    row -= product.parts[index].columns;
  }
  const Part& part = product.parts[index];
  const T* from = is_weight ? static_cast<const T*>(part.weight) + row * part.weight_stride
                            : static_cast<const T*>(product.x) + row * product.x_strides.x;
  // Teams past the last row still take part in the block's barriers.
  const int width = !is_weight || row < part.columns ? static_cast<int>(product.channels) : 0;
  const int64_t place = is_weight ? part.first_unit + row : row;
  const auto for_each_vector = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kVectorsInThread; ++i) {
      const int channel = (i * team.size() + team.member()) * kLanes;
      if (channel < width) visit(i, channel);
    }
  };
  begin_kernel();

  Vector<T> packed[kVectorsInThread] = {};
  for_each_vector([&](int i, int channel) { packed[i] = Vector<T>::load(from + channel); });
  Peak peak;
#pragma unroll
  for (const Vector<T>& vector : packed) peak.include(vector);
  const float unit = team.reduce(peak, [](Peak a, Peak b) { return a | b; }).unit();
  for_each_vector([&](int i, int channel) {
    float values[kLanes];
    packed[i].unpack(values);
    store_fp8(to + place * width + channel, values, inverse_of_unit(unit));
  });
  if (width > 0 && team.member() == 0) units[place] = from_float<__nv_bfloat16>(unit);
}

}  // namespace

void launch_round_rows(const Product& product, void* to, void* units, cudaStream_t stream) {
  int64_t rows = product.rows;
  for (const Part& part : std::span(product.parts, product.part_count)) rows += part.columns;
  const int team_size = team_size_for(product.channels / kLanes, kVectorsInThread);
  launch_kernel(dispatch_half(product.dtype, []<class T>(T) { return &round_rows<T>; }),
                blocks_for(rows * team_size, kTeamBlockThreads), kTeamBlockThreads, 0, stream, product, team_size,
                static_cast<Fp8*>(to), static_cast<__nv_bfloat16*>(units));
}

}  // namespace headrace::cuda
