// Linear, GroupedLinear and MatMul, as products.
#include "backends/vulkan/kernels/kernels.h"
#include "backends/vulkan/kernels/product.h"

namespace headrace::vulkan {
namespace {

constexpr int64_t kMostThinRows = 4;

// One x, and the layers that read it.
class Layers {
 public:
  Layers(const KernelSpec& spec, bool may_be_thin, bool allow_tf32, Recipe& recipe) : spec_(spec), recipe_(recipe) {
    const Operand x = Operand::of(spec, Linear::kX).in_four_axes();
    is_thin_ = may_be_thin && x.layout.shape[2] <= kMostThinRows;
    arithmetic_ = is_thin_ ? Arithmetic::in_vectors(x.layout.dtype)
                           : Arithmetic::choose(x.layout.dtype, allow_tf32, recipe.traits);
    x_ = pack_rows(x, arithmetic_, recipe);
  }

  // Its results start at `column`.
  Product prepare(size_t weight, size_t bias, int64_t column) const {
    const Layout& y = spec_.result;
    const Operand b = pack_rows(Operand::of(spec_, weight).in_four_axes(), arithmetic_, recipe_);
    const bool is_aligned = has_vectors(y, 4) && have_vectors(spec_.operands.subspan(bias, 1), 4) && column % 4 == 0 &&
                            b.layout.shape[2] % 4 == 0;
    return {arithmetic_,
            x_,
            b,
            {},
            {.dtype = y.dtype,
             .is_aligned = is_aligned,
             .bias = Address::operand(bias),
             .result_rows = {.start = column, .by_x = y.strides[0]}}};
  }

  std::string add(const Product& product) const {
    return is_thin_ ? add_thin_product(product, recipe_) : add_tiled_product(product, recipe_);
  }

 private:
  const KernelSpec& spec_;
  Recipe& recipe_;
  bool is_thin_;
  Arithmetic arithmetic_;
  Operand x_;
};

}  // namespace

void plan_kernel(const Linear& op, const KernelSpec& spec, Recipe& recipe) {
  const Layers layers(spec, !op.gated, op.allow_tf32, recipe);
  Product product = layers.prepare(Linear::kWeight, Linear::kBias, 0);
  Epilogue& epilogue = product.epilogue;
  epilogue.activation = op.activation;
  epilogue.gated = op.gated;
  if (const std::optional<Layout>& residual = spec.operands[Linear::kResidual]) {
    epilogue.residual = Address::operand(Linear::kResidual);
    epilogue.residual_rows.by_x = residual->strides[0];
    epilogue.is_aligned &= has_vectors(*residual, 4);
  }
  recipe.name += layers.add(product);
}

// The parts need no barrier between them, so the device runs them side by side.
void plan_kernel(const GroupedLinear& op, const KernelSpec& spec, Recipe& recipe) {
  const Layers layers(spec, true, op.allow_tf32, recipe);
  std::vector<Product> products;
  int64_t column = 0;
  for (size_t part = 0; part < GroupedLinear::parts(spec.operands.size()); ++part) {
    products.push_back(layers.prepare(GroupedLinear::weight(part), GroupedLinear::bias(part), column));
    column += products.back().b.layout.shape[2];
  }
  std::string name;
  for (Product& product : products) {
    product.company = std::ssize(products);
    name = layers.add(product);
  }
  recipe.name += name;
}

void plan_kernel(const MatMul& op, const KernelSpec& spec, Recipe& recipe) {
  const Layout& y = spec.result;
  const Arithmetic arithmetic = Arithmetic::choose(y.dtype, op.allow_tf32, recipe.traits);
  const Operand a = pack_rows(Operand::of(spec, MatMul::kA), arithmetic, recipe);
  const Operand b = pack_rows(Operand::of(spec, MatMul::kB).permuted({0, 1, 3, 2}), arithmetic, recipe);
  const Epilogue epilogue{.dtype = y.dtype, .is_aligned = has_vectors(y, 4), .result_rows = Rows::of_matrices(y)};
  recipe.name += add_tiled_product({arithmetic, a, b, {}, epilogue}, recipe);
}

}  // namespace headrace::vulkan
