// Attention: flash kernels, and for heads too wide for a lane's registers, two products on some queries at a time.
#include <fmt/core.h>

#include <algorithm>

#include "backends/vulkan/kernels/kernels.h"
#include "backends/vulkan/kernels/product.h"

namespace headrace::vulkan {
namespace {

constexpr int64_t kWidestFlashHead = 160;
constexpr int64_t kMostScoresAtOnce = 16 << 20;
// As in attention.glsl.
enum class Mask : uint8_t { kNone, kCausal, kAdditive, kBoolean };

struct MatrixTile {
  int64_t subgroups, rows, keys;

  int64_t own_vectors(const MatrixShape& matrix) const {
    const int64_t weights = rows * (keys / 8 + 1), strip = int64_t{matrix.rows} * (matrix.columns / 4 + 1);
    return matrix.has_narrow_sums ? std::max(weights, strip) : weights + strip;
  }
};

// The first that fits.
std::optional<MatrixTile> choose_matrix_tile(int64_t size, const Traits& traits) {
  for (const MatrixTile tile : {MatrixTile{4, 32, 32}, {4, 16, 32}, {4, 16, 16}, {8, 8, 16}}) {
    const int64_t vectors = 2 * tile.keys * (size / 8 + 1) + tile.subgroups * tile.own_vectors(*traits.matrix);
    const bool is_last = tile.rows == traits.matrix->rows && tile.keys == 16;
    const bool has_registers = tile.rows * (size + tile.keys) <= int64_t{traits.accumulators} * traits.lanes;
    // With a wider head, 32 rows take so many registers that too few workgroups run at once.
    const bool is_worth_its_rows = tile.rows <= 16 || size <= 48;
    if (tile.rows >= traits.matrix->rows && vectors * kVectorBytes <= traits.shared_bytes &&
        tile.subgroups * traits.lanes <= traits.most_threads && ((has_registers && is_worth_its_rows) || is_last)) {
      return tile;
    }
  }
  return {};
}

void add_flash(const Attention& op, const KernelSpec& spec, const std::optional<MatrixTile>& tile, Recipe& recipe) {
  const Layout& y = spec.result;
  const auto [batch, queries, heads, size] = std::tie(y.shape[0], y.shape[1], y.shape[2], y.shape[3]);
  const int64_t keys = spec.operands[Attention::kKey]->shape[1];
  const Arithmetic arithmetic =
      tile ? Arithmetic::choose_without_bfloat16(y.dtype, false, recipe.traits) : Arithmetic::in_vectors(y.dtype);
  std::array<Operand, 3> parts;
  for (size_t i = 0; i < parts.size(); ++i) parts[i] = pack_rows(Operand::of(spec, i), arithmetic, recipe);
  const std::optional<Layout>& mask = spec.operands[Attention::kMask];
  const Mask kind = !mask                         ? op.causal ? Mask::kCausal : Mask::kNone
                    : mask->dtype == DType::kBool ? Mask::kBoolean
                                                  : Mask::kAdditive;
  // Without matrix units, a thread has 16 sums for each 32 columns, and a wider head is made in slices.
  const int64_t most_chunks = std::clamp(recipe.traits.accumulators / 16, 2, 5);
  const int64_t slices = tile ? 1 : ceil_div(size, 32 * most_chunks);
  const int64_t tiles = ceil_div(queries, tile ? tile->subgroups * tile->rows : 64);

  Words table(heads, queries, keys, size, ceil_div(size, arithmetic.vector), tiles, slices, op.scale);
  for (const Operand& part : parts) {
    for (size_t axis = 0; axis < 3; ++axis) table.add(part.layout.strides[axis] / arithmetic.vector);
  }
  table.add(std::span(y.strides).first(3));
  table.add(mask ? mask->strides : Strides(4));
  Words constants(y.dtype, has_vectors(y, 4), kind);
  if (tile) {
    const MatrixShape& matrix = *recipe.traits.matrix;
    constants.add(std::array{round_up(size, 16), tile->rows, tile->keys, tile->own_vectors(matrix)});
    constants.add(std::array<int, 5>{});  // Up to the constants of matrices.glsl.
    constants.add(std::array{matrix.rows, matrix.columns, matrix.depth});
    recipe.name += fmt::format("_matrix_{}x{}", tile->subgroups * tile->rows, tile->keys);
  } else {
    constants.add(ceil_div(size, 32 * slices));
    recipe.name += "_fma";
  }
  recipe.add({.shader = !tile                                   ? "attention_fma"
                        : recipe.traits.matrix->has_narrow_sums ? "attention_matrix"
                                                                : "attention_wide_matrix",
              .threads = static_cast<uint32_t>(tile ? tile->subgroups * recipe.traits.lanes : 128),
              .constants = constants,
              .groups = batch * heads * tiles * slices,
              .addresses = {Address::result(), parts[0].address, parts[1].address, parts[2].address,
                            Address::operand(Attention::kMask), parts[0].scale, parts[1].scale, parts[2].scale},
              .table = table,
              .flops = 2.0 * static_cast<double>(y.elements()) * static_cast<double>(keys * (1 + slices))});
}

void add_products(const Attention& op, const KernelSpec& spec, Recipe& recipe) {
  const Layout y = Operand{{}, spec.result}.permuted({0, 2, 1, 3}).layout;
  const auto [batch, heads, queries] = std::tie(y.shape[0], y.shape[1], y.shape[2]);
  const Arithmetic arithmetic = Arithmetic::choose_without_bfloat16(y.dtype, false, recipe.traits);
  const Operand query = pack_rows(Operand::of(spec, Attention::kQuery).permuted({0, 2, 1, 3}), arithmetic, recipe);
  const Operand key = pack_rows(Operand::of(spec, Attention::kKey).permuted({0, 2, 1, 3}), arithmetic, recipe);
  const Operand value = pack_rows(Operand::of(spec, Attention::kValue).permuted({0, 2, 3, 1}), arithmetic, recipe);
  const int64_t keys = key.layout.shape[2];
  const int64_t width = value.layout.shape[3];
  const int64_t chunk =
      std::min(queries, std::max<int64_t>(64, kMostScoresAtOnce / (batch * heads * width) / 128 * 128));
  const Address scores = recipe.scratch(batch * heads * chunk * width * 4);
  const Address weights = recipe.scratch(batch * heads * chunk * width * size_bytes(arithmetic.dtype));
  // Weights near 1 / keys would be subnormal in float16.
  constexpr float kWeightGain = 1 << 14;
  std::array<Address, 2> sums;
  std::string name;
  for (int64_t first = 0; first < queries; first += chunk) {
    const int64_t count = std::min(chunk, queries - first);
    const Layout dense = Layout::row_major({arithmetic.dtype, {batch, heads, count, width}});
    Operand some = query;
    some.address = query.address.plus(first * query.layout.strides[2] * size_bytes(arithmetic.dtype));
    some.layout.shape[2] = count;
    // Without a bias, a last run of four that overhangs the keys does no harm.
    const Epilogue scoring{.is_aligned = true, .result = scores.written(), .result_rows = Rows::of_matrices(dense)};
    add_tiled_product({arithmetic, some, key, {}, scoring}, recipe, &sums[0]);
    const int64_t rows = batch * heads * count;
    add_softmax({.x = scores,
                 .result = weights.written(),
                 .x_layout = {DType::kFloat32, {rows, keys}, {width, 1}},
                 .result_layout = Layout::row_major({arithmetic.dtype, {rows, width}}),
                 .scale = op.scale,
                 .gain = kWeightGain},
                recipe);
    Epilogue mixing{.dtype = y.dtype,
                    .is_aligned = has_vectors(y, 4),
                    .gain = 1 / kWeightGain,
                    .result_rows = Rows::of_matrices(y)};
    mixing.result_rows.start = first * y.strides[2];
    name = add_tiled_product({arithmetic, {weights, dense}, value, {}, mixing}, recipe, &sums[1]);
  }
  recipe.name += "_products" + name;
}

}  // namespace

void plan_kernel(const Attention& op, const KernelSpec& spec, Recipe& recipe) {
  const Shape& shape = spec.result.shape;
  if (shape[3] > kWidestFlashHead && !op.causal && !spec.operands[Attention::kMask])
    return add_products(op, spec, recipe);
  std::optional<MatrixTile> tile;
  if (shape[3] <= kWidestFlashHead &&
      Arithmetic::choose_without_bfloat16(spec.result.dtype, false, recipe.traits).uses_matrices) {
    tile = choose_matrix_tile(round_up(shape[3], 16), recipe.traits);
  }
  add_flash(op, spec, tile, recipe);
}

}  // namespace headrace::vulkan
