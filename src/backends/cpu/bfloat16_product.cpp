#include "backends/cpu/bfloat16_product.h"

#ifdef HEADRACE_WITH_ONEDNN

#include <fmt/core.h>
#include <omp.h>

#include <limits>
#include <oneapi/dnnl/dnnl.hpp>
#include <set>
#include <vector>

#include "core/error.h"

namespace headrace::cpu {
namespace {

using Description = dnnl::memory::desc;

// Generating a tile's code takes about 0.4 ms, as long as this many multiply-adds take without it.
constexpr double kLeastMultiplyAdds = 2e7;

// oneDNN sizes its scratchpad for the threads it may use, and asks OpenMP how many that is.
class OneThread {
 public:
  OneThread() { omp_set_num_threads(1); }
  OneThread(const OneThread&) = delete;
  OneThread& operator=(const OneThread&) = delete;
  ~OneThread() { omp_set_num_threads(before_); }

 private:
  int before_ = omp_get_max_threads();
};

const dnnl::engine& engine() {
  // Never destroyed, since kernels may outlive static objects.
  static const auto& shared = *new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return shared;
}

// Rows that do not overlap, and that oneDNN's 32-bit offsets can span.
bool has_plain_rows(const Matrix& tile) {
  return tile.column_stride == 1 && tile.row_stride >= tile.columns &&
         tile.rows * tile.row_stride < std::numeric_limits<int32_t>::max() / 4;
}

std::set<int64_t> sizes_of(const Split& split) { return {split[0].size, split[split.count() - 1].size}; }

class OnednnProduct final : public Bfloat16Product {
 public:
  // False if oneDNN has only its reference code for this tile, which is far slower than widening to float32.
  bool add_tile(const Matrix& a, int64_t columns) {
    using Type = dnnl::memory::data_type;
    const OneThread one_thread;
    dnnl::primitive_attr attributes;
    attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
    const Description from({a.rows, a.columns}, Type::bf16, {a.row_stride, 1});
    const Description weight({a.columns, columns}, Type::bf16, {1, a.columns});
    const Description sums({a.rows, columns}, Type::f32, {kPanelColumns, 1});
    const dnnl::matmul::primitive_desc chosen(engine(), from, weight, sums, attributes);
    if (std::string_view(chosen.impl_info_str()).starts_with("ref")) return false;
    tiles_.push_back({a.rows, columns, from, weight, sums, chosen.scratchpad_desc(), dnnl::matmul(chosen)});
    scratch_bytes_ = std::max(scratch_bytes_, static_cast<int64_t>(chosen.scratchpad_desc().get_size()));
    return true;
  }

  int64_t scratch_floats() const override { return ceil_div(scratch_bytes_, size_bytes(DType::kFloat32)); }

  void multiply(const Matrix& a, const Matrix& b, float* sums, float* scratch) const override {
    const Tile& tile = *std::ranges::find_if(
        tiles_, [&](const Tile& candidate) { return candidate.rows == a.rows && candidate.columns == b.columns; });
    // oneDNN leaves the padding alone, and garbage there could be subnormal, which would slow the epilogue.
    if (b.columns % kPadFloats != 0) std::fill_n(sums, a.rows * kPanelColumns, 0.F);
    try {
      const OneThread one_thread;
      dnnl::stream stream(engine());
      tile.primitive.execute(stream, {{DNNL_ARG_SRC, {tile.a, engine(), const_cast<void*>(a.data.address)}},
                                      {DNNL_ARG_WEIGHTS, {tile.b, engine(), const_cast<void*>(b.data.address)}},
                                      {DNNL_ARG_DST, {tile.sums, engine(), sums}},
                                      {DNNL_ARG_SCRATCHPAD, {tile.scratchpad, engine(), scratch}}});
      stream.wait();
    } catch (const dnnl::error& error) {
      throw DeviceError(
          fmt::format("oneDNN failed on a {}x{}x{} bfloat16 product: {}. Set ONEDNN_MAX_CPU_ISA=AVX2 to do "
                      "without it.",
                      a.rows, a.columns, b.columns, error.what()));
    }
  }

 private:
  struct Tile {
    int64_t rows, columns;
    Description a, b, sums, scratchpad;
    dnnl::matmul primitive;
  };

  std::vector<Tile> tiles_;  // The whole one, and those at the last rows and columns.
  int64_t scratch_bytes_ = 0;
};

}  // namespace

bool has_bfloat16_products() {
  constexpr auto kNeeded = static_cast<unsigned>(dnnl::cpu_isa::avx512_core_bf16);
  return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & kNeeded) == kNeeded;
}

std::unique_ptr<Bfloat16Product> make_bfloat16_product(const Matrix& a, const Matrix& b, int64_t block_rows) {
  const Split blocks{a.rows, block_rows};
  const Split panels{b.columns, kPanelColumns};
  const double multiply_adds = static_cast<double>(a.rows * a.columns) * static_cast<double>(b.columns);
  // b must be a weight as PyTorch keeps it: dense, and transposed.
  if (a.data.dtype != DType::kBFloat16 || multiply_adds < kLeastMultiplyAdds || b.column_stride != b.rows ||
      !has_plain_rows(a.row_block(blocks[0])) || !has_plain_rows(b.column_block(panels[0]).transposed()) ||
      !has_bfloat16_products()) {
    return nullptr;
  }
  try {
    auto product = std::make_unique<OnednnProduct>();
    for (const int64_t rows : sizes_of(blocks)) {
      for (const int64_t columns : sizes_of(panels)) {
        if (!product->add_tile(a.row_block({0, rows}), columns)) return nullptr;
      }
    }
    return product;
  } catch (const dnnl::error&) {
    return nullptr;  // Where generating code is forbidden, say. Our own product takes every shape.
  }
}

}  // namespace headrace::cpu

#else

namespace headrace::cpu {

bool has_bfloat16_products() { return false; }

std::unique_ptr<Bfloat16Product> make_bfloat16_product(const Matrix& /*a*/, const Matrix& /*b*/,
                                                       int64_t /*block_rows*/) {
  return nullptr;
}

}  // namespace headrace::cpu

#endif
