// Helpers for protobuf's wire format. The field numbers in the readers are those of onnx.proto.
#pragma once

#include <protozero/pbf_reader.hpp>
#include <string_view>
#include <vector>

namespace headrace::onnx {

using Message = protozero::pbf_reader;

// Values of Message::tag_and_type(). A field of another wire type than the schema's is skipped as unknown.
constexpr uint32_t number_field(uint32_t tag) { return tag_and_type(tag, protozero::pbf_wire_type::varint); }
constexpr uint32_t float_field(uint32_t tag) { return tag_and_type(tag, protozero::pbf_wire_type::fixed32); }
constexpr uint32_t double_field(uint32_t tag) { return tag_and_type(tag, protozero::pbf_wire_type::fixed64); }
constexpr uint32_t bytes_field(uint32_t tag) { return tag_and_type(tag, protozero::pbf_wire_type::length_delimited); }

inline std::string_view read_text(Message& message) {
  const protozero::data_view view = message.get_view();
  return {view.data(), view.size()};
}

// A StringStringEntryProto.
inline std::pair<std::string_view, std::string_view> read_entry(Message message) {
  std::pair<std::string_view, std::string_view> entry;
  while (message.next()) {
    switch (message.tag_and_type()) {
      case bytes_field(1): entry.first = read_text(message); break;
      case bytes_field(2): entry.second = read_text(message); break;
      default: message.skip();
    }
  }
  return entry;
}

template <class T, class Range>
void append_all(std::vector<T>& items, const Range& packed) {
  for (const T item : packed) items.push_back(item);
}

}  // namespace headrace::onnx
