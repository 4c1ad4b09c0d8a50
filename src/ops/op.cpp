#include "ops/op.h"

#include <fmt/core.h>

#include <algorithm>
#include <ranges>

#include "ops/require.h"

namespace headrace {
namespace {

// Calls on_number for each number in an attribute, and on_list(size) and on_end around each list of them.
template <class T, class Visitor>
void walk(const T& field, Visitor& visitor) {
  if constexpr (std::is_enum_v<T>) {
    visitor.on_number(static_cast<int>(field));
  } else if constexpr (std::is_arithmetic_v<T>) {
    visitor.on_number(field);
  } else if constexpr (std::ranges::range<T>) {
    visitor.on_list(field.size());
    for (const auto& item : field) walk(item, visitor);
    visitor.on_end();
  } else {
    visitor.on_list(std::tuple_size_v<decltype(field.fields())>);
    std::apply([&](const auto&... items) { (walk(items, visitor), ...); }, field.fields());
    visitor.on_end();
  }
}

struct KeyWriter {
  std::string& key;

  template <class T>
  void on_number(T number) {
    key.append(reinterpret_cast<const char*>(&number), sizeof number);
  }
  void on_list(size_t size) { on_number(static_cast<uint8_t>(size)); }
  void on_end() {}
};

struct TextWriter {
  std::string text;

  void separate() {
    if (text.back() != '{') text += ' ';
  }
  template <class T>
  void on_number(T number) {
    separate();
    text += fmt::format("{}", number);
  }
  void on_list(size_t /*size*/) {
    separate();
    text += '{';
  }
  void on_end() { text += '}'; }
};

}  // namespace

std::string_view name_of(const Op& op) {
  return std::visit([](const auto& it) { return it.kName; }, op);
}

TensorType infer_type(const Op& op, OperandTypes operands) {
  TensorType type = std::visit([&](const auto& it) { return it.infer(operands); }, op);
  if (type.rank() > kMaxRank || std::ranges::any_of(type.shape, [](int64_t size) { return size < 1; })) {
    Require(name_of(op), operands).fail(fmt::format("{} is empty or has over {} axes", to_string(type), kMaxRank));
  }
  return type;
}

bool needs_rows(const Op& op, size_t operand) {
  return std::visit([&](const auto& it) { return it.needs_rows(operand); }, op);
}

bool writes_rows(const Op& op) {
  return std::visit([](const auto& it) { return it.kWritesRows; }, op);
}

bool may_overwrite(const Op& op, size_t operand) {
  return std::visit([&](const auto& it) { return it.may_overwrite(operand); }, op);
}

bool is_view(const Op& op) {
  return std::holds_alternative<Reshape>(op) || std::holds_alternative<Permute>(op) ||
         std::holds_alternative<Slice>(op) || std::holds_alternative<Broadcast>(op);
}

bool is_given(const Op& op) { return std::holds_alternative<Input>(op) || std::holds_alternative<Number>(op); }

bool is_training_op(const Op& op) { return op.index() >= Op(Detach{}).index(); }

std::string to_string(const Op& op) {
  TextWriter writer{std::string(name_of(op))};
  std::visit([&](const auto& it) { walk(it, writer); }, op);
  return writer.text;
}

void append_key(const Op& op, std::string& key) {
  KeyWriter writer{key};
  writer.on_number(static_cast<uint8_t>(op.index()));
  std::visit([&](const auto& it) { walk(it, writer); }, op);
}

}  // namespace headrace
