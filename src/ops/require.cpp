#include "ops/require.h"

namespace headrace {

void Require::fail(std::string_view problem) const {
  std::string given;
  for (const TensorType* operand : operands_) {
    given += (given.empty() ? "" : ", ") + (operand != nullptr ? to_string(*operand) : "none");
  }
  throw ShapeError(fmt::format("{}({}): {}.", op_, given, problem));
}

void Require::count(size_t operand_count) const {
  if (operands_.size() != operand_count) fail(fmt::format("it takes {} operands", operand_count));
}

const TensorType& Require::present(size_t operand) const {
  if (operand >= operands_.size() || operands_[operand] == nullptr) fail(fmt::format("operand {} is missing", operand));
  return *operands_[operand];
}

const TensorType& Require::rank(size_t operand, size_t rank) const {
  if (present(operand).rank() != rank) fail(fmt::format("operand {} must have {} axes", operand, rank));
  return *operands_[operand];
}

const TensorType& Require::floats(size_t operand, size_t rank) const {
  if (!is_compute_float(this->rank(operand, rank).dtype)) {
    fail(fmt::format("operand {} must be float32, float16 or bfloat16", operand));
  }
  return *operands_[operand];
}

void Require::type_if_present(size_t operand, const TensorType& wanted) const {
  if (operands_[operand] != nullptr) type(operand, wanted);
}

void Require::affine(size_t first, size_t count, const TensorType& x) const {
  DType dtype = x.dtype;
  for (const TensorType* row : operands_.subspan(first, count)) {
    if (row != nullptr && row->dtype == DType::kFloat32) dtype = DType::kFloat32;
  }
  for (size_t i = first; i < first + count; ++i) type_if_present(i, {dtype, {x.shape.back()}});
}

void Require::type(size_t operand, const TensorType& wanted) const {
  if (present(operand) != wanted) fail(fmt::format("operand {} must be {}", operand, to_string(wanted)));
}

}  // namespace headrace
