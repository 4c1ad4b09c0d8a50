#include "backends/vulkan/kernels/product.h"

#include <fmt/core.h>

#include "backends/vulkan/kernels/tiling.h"

namespace headrace::vulkan {
namespace {

constexpr uint32_t kThreads = 256, kThinThreads = 128;

std::optional<HaloSizes> halo_of(const Product& product) {
  if (!product.windows) return {};
  const Windows& windows = *product.windows;
  const auto [fewest, most] = std::minmax(windows.taps[0], windows.taps[1]);
  const int64_t taps = fewest * most;
  const bool is_dense = windows.stride == Size2d{1, 1} && windows.dilation == Size2d{1, 1} && windows.phases == 1;
  const bool reads_one_frame = product.b.layout.shape[3] == taps * product.a.layout.shape[3];
  if (!is_dense || !reads_one_frame || fewest < 2 || most > 3) return {};
  return HaloSizes{windows.images, windows.size[0], windows.size[1], taps};
}

ProductSizes sizes_of(const Product& product) {
  const Shape& b = product.b.layout.shape;
  const std::optional<Windows>& windows = product.windows;
  return {.planes = b[0] * b[1],
          .rows = windows ? windows->images * windows->size[0] * windows->size[1] : product.a.layout.shape[2],
          .columns = b[2],
          .depth = b[3] / product.arithmetic.vector,
          .uses_matrices = product.arithmetic.uses_matrices,
          .may_split = product.company == 1,
          .halo = halo_of(product)};
}

double flops_of(const Product& product) {
  return 2.0 * static_cast<double>(sizes_of(product).rows) * static_cast<double>(product.b.layout.elements());
}

void add_rows(const Rows& rows, int64_t unit, Words& table) {
  for (const int64_t stride : {rows.start, rows.by_plane[0], rows.by_plane[1], rows.by_image, rows.by_y, rows.by_x}) {
    table.add(stride / unit);
  }
}

// The table of product.glsl.
Words describe(const Product& product, const Tiling& tiling) {
  const ProductSizes sizes = sizes_of(product);
  const Windows windows = product.windows.value_or(Windows{});
  const Epilogue& epilogue = product.epilogue;
  const Layout& a = product.a.layout;
  const Layout& b = product.b.layout;
  const int64_t vector = product.arithmetic.vector;
  const int64_t channels = product.windows && windows.groups > 1 ? windows.group_channels : a.shape[3] / vector;
  Words table(sizes.rows, sizes.columns, channels, sizes.depth, sizes.planes, tiling.splits, tiling.split_depth,
              round_up(sizes.columns, 4), tiling.tiles_down, ceil_div(sizes.columns, tiling.tile.columns),
              windows.groups, b.shape[1], divisor(windows.size[1]), divisor(windows.size[0]), divisor(windows.taps[1]),
              divisor(windows.taps[0]), a.shape[1], a.shape[2], windows.stride, windows.dilation, windows.pad,
              windows.plane_pad, windows.phases, windows.crop, windows.result_width, b.strides[2] / vector,
              b.strides[0] / vector, b.strides[1] / vector, epilogue.shift_stride, epilogue.gain, epilogue.scale);
  add_rows(product.windows ? Rows::of_image(a) : Rows::of_matrices(a), vector, table);
  for (const Rows& rows : {epilogue.result_rows, epilogue.residual_rows, epilogue.addend_rows})
    add_rows(rows, 1, table);
  return table;
}

// Without the epilogue, a shader only makes sums.
Dispatch dispatch_of(std::string_view shader, const Product& product, bool multiplies, bool finishes, Address sums,
                     const Tiling& tiling = {{1, 1}}) {
  const Epilogue epilogue = finishes ? product.epilogue : Epilogue{.result = {}};
  return {.shader = shader,
          .constants = Words(epilogue.dtype, product.arithmetic.dtype, epilogue.activation, epilogue.gated,
                             product.windows.has_value()),
          .addresses = {epilogue.result, multiplies ? product.a.address : Address{},
                        multiplies ? product.b.address : Address{}, epilogue.bias, epilogue.shift, epilogue.residual,
                        epilogue.addend, finishes ? sums : sums.written(), product.a.scale, product.b.scale},
          .table = describe(product, tiling),
          .flops = multiplies ? flops_of(product) : 0};
}

int64_t result_runs(const Product& product) {
  const ProductSizes sizes = sizes_of(product);
  return sizes.planes * sizes.rows * ceil_div(sizes.columns / (product.epilogue.gated ? 2 : 1), 4);
}

// The constants of product.glsl, with which those of every product's shader start.
enum Constant : uint8_t { kType, kOperandType, kActivation, kGated, kWindows, kSharedConstants };

Variant tiled_variant(std::vector<uint32_t> constants, bool uses_matrices, bool makes_sums, const Tiling& tiling,
                      const Traits& traits) {
  const Tile& tile = tiling.tile;
  const MatrixShape matrix = traits.matrix.value_or(MatrixShape{});
  // One pipeline makes the sums for every epilogue.
  if (makes_sums) constants[kType] = constants[kActivation] = constants[kGated] = 0;
  const bool is_bfloat16 = static_cast<DType>(constants[kOperandType]) == DType::kBFloat16;
  return {!uses_matrices ? "product_fma"
          : is_bfloat16  ? "product_bfloat_matrix"
                         : "product_matrix",
          static_cast<uint32_t>(tiling.threads),
          Words(constants, makes_sums, tile.rows, tile.columns, tile.part_rows, tile.part_columns, tile.row_vectors,
                tiling.shared_vectors, matrix.rows, matrix.columns, matrix.depth, tile.has_halo)};
}

}  // namespace

std::string add_tiled_product(const Product& product, Recipe& recipe, Address* kept_sums) {
  const ProductSizes sizes = sizes_of(product);
  ProductSizes together = sizes;
  together.planes *= product.company;
  const Tiling tiling = choose_tiling(together, recipe.traits);
  const Tile& tile = tiling.tile;
  const bool makes_sums = tiling.splits > 1 || !product.epilogue.is_aligned;
  Address sums;
  if (makes_sums) {
    const int64_t bytes = tiling.splits * sizes.planes * sizes.rows * round_up(sizes.columns, 4) * 4;
    sums = kept_sums != nullptr && kept_sums->bytes >= bytes ? *kept_sums : recipe.scratch(bytes);
    if (kept_sums != nullptr) *kept_sums = sums;
  }
  Dispatch multiplying = dispatch_of({}, product, true, !makes_sums, sums, tiling);
  Variant variant = tiled_variant(multiplying.constants, sizes.uses_matrices, makes_sums, tiling, recipe.traits);
  multiplying.shader = variant.shader;
  multiplying.threads = variant.threads;
  multiplying.constants = std::move(variant.constants);
  multiplying.groups = tiling.splits * sizes.planes * tiling.tiles_down * ceil_div(sizes.columns, tile.columns);
  recipe.add(std::move(multiplying));
  if (makes_sums) {
    Dispatch finishing = dispatch_of("product_finish", product, false, true, sums, tiling);
    finishing.constants.push_back(product.epilogue.is_aligned);
    finishing.groups = ceil_div(result_runs(product), kThreads);
    recipe.add(std::move(finishing));
  }
  return fmt::format("_{}{}_{}x{}{}", sizes.uses_matrices ? "matrix" : "fma", tile.has_halo ? "_halo" : "", tile.rows,
                     tile.columns, tiling.splits > 1 ? fmt::format("_split{}", tiling.splits) : "");
}

std::string add_thin_product(const Product& product, Recipe& recipe) {
  Dispatch dispatch = dispatch_of("product_thin", product, true, true, {});
  dispatch.threads = kThinThreads;
  dispatch.groups = ceil_div(result_runs(product), dispatch.threads / recipe.traits.lanes);
  recipe.add(std::move(dispatch));
  return "_thin";
}

std::string add_plain_product(const Product& product, Recipe& recipe) {
  Dispatch dispatch = dispatch_of("product_plain", product, true, true, {});
  dispatch.groups = ceil_div(result_runs(product), kThreads);
  recipe.add(std::move(dispatch));
  return "_plain";
}

std::vector<Variant> spare_products(const Variant& variant, const Traits& traits) {
  const std::vector<uint32_t> shared(variant.constants.begin(), variant.constants.begin() + kSharedConstants);
  const bool is_tiled = variant.shader.ends_with("_matrix") || variant.shader == "product_fma";
  const bool makes_sums = is_tiled && variant.constants[kSharedConstants] != 0;
  // The kernel that finishes the sums knows the epilogue.
  if (makes_sums || !(is_tiled || variant.shader == "product_finish")) return {};
  const auto operand_type = static_cast<DType>(shared[kOperandType]);
  const bool uses_matrices = Arithmetic::choose(operand_type, false, traits).uses_matrices;
  std::vector<Variant> spares{{"product_finish", kThreads, Words(shared, false)},
                              {"product_finish", kThreads, Words(shared, true)}};
  if (shared[kGated] == 0 && shared[kWindows] == 0) {
    spares.emplace_back(Variant{"product_thin", kThinThreads, shared}).constants[kOperandType] = shared[kType];
  }
  for (const Tiling& tiling : fitting_tilings(uses_matrices, shared[kWindows] != 0, traits)) {
    for (const bool sums : {false, true}) spares.push_back(tiled_variant(shared, uses_matrices, sums, tiling, traits));
  }
  return spares;
}

}  // namespace headrace::vulkan
