#include "onnx/tensor_reader.h"

#include <fmt/core.h>

#include <charconv>
#include <cstring>

#include "onnx/external_path.h"
#include "onnx/network.h"

namespace headrace::onnx {
namespace {

// Smaller ones are quicker to take from the mapping than to read.
constexpr int64_t kLeastReadBytes = 64 << 10;

struct Fields {
  std::string_view name;
  int64_t type_code = 0;
  std::vector<int64_t> shape;
  std::optional<std::string_view> raw;
  std::vector<int64_t> integers;  // Also the bits of 16-bit floats.
  std::vector<float> floats;
  std::vector<double> doubles;
  bool is_external = false;
  std::map<std::string_view, std::string_view> external;
};

Fields read_fields(Message message) {
  Fields fields;
  while (message.next()) {
    switch (message.tag_and_type()) {
      case number_field(1): fields.shape.push_back(message.get_int64()); break;
      case bytes_field(1): append_all(fields.shape, message.get_packed_int64()); break;
      case number_field(2): fields.type_code = message.get_int64(); break;
      case float_field(4): fields.floats.push_back(message.get_float()); break;
      case bytes_field(4): append_all(fields.floats, message.get_packed_float()); break;
      case number_field(5):
      case number_field(7): fields.integers.push_back(message.get_int64()); break;
      case bytes_field(5):
      case bytes_field(7): append_all(fields.integers, message.get_packed_int64()); break;
      case bytes_field(8): fields.name = read_text(message); break;
      case bytes_field(9): fields.raw = read_text(message); break;
      case double_field(10): fields.doubles.push_back(message.get_double()); break;
      case bytes_field(10): append_all(fields.doubles, message.get_packed_double()); break;
      case bytes_field(13): fields.external.insert(read_entry(message.get_message())); break;
      case number_field(14): fields.is_external = message.get_int64() == 1; break;
      default: message.skip();
    }
  }
  return fields;
}

int64_t external_number(const Fields& fields, std::string_view key, int64_t otherwise) {
  const auto found = fields.external.find(key);
  if (found == fields.external.end()) return otherwise;
  const std::string_view text = found->second;
  int64_t number = -1;
  if (std::from_chars(text.data(), text.data() + text.size(), number).ptr != text.data() + text.size() || number < 0) {
    throw Error(fmt::format("The {} of its external data, \"{}\", is not a count of bytes.", key, printable(text)));
  }
  return number;
}

void require_bytes(const Tensor& wanted, int64_t bytes) {
  const int64_t needed = wanted.elements() * size_bytes(wanted.dtype());
  if (bytes != needed) {
    throw Error(fmt::format("{} needs {} bytes, but has {}. The file is damaged.", to_string(wanted), needed, bytes));
  }
}

// The size is checked before any memory is taken, since a small file may claim a huge shape.
Tensor read_data(const Fields& fields, DType dtype, os::InputFile& file, const std::filesystem::path& path) {
  const Tensor wanted(dtype, Dims(fields.shape), false);
  const int64_t bytes = wanted.elements() * size_bytes(dtype);
  const auto read_from = [&](const os::InputFile& source, int64_t offset_bytes) {
    Tensor tensor = Tensor::allocate(dtype, wanted.shape());
    source.read(offset_bytes, {tensor.data(), static_cast<size_t>(bytes)});
    return tensor;
  };
  if (fields.is_external) {
    const auto location = fields.external.find("location");
    const os::InputFile data(external_path(path, location == fields.external.end() ? "" : location->second));
    const int64_t offset_bytes = external_number(fields, "offset", 0);
    require_bytes(wanted, external_number(fields, "length", bytes));
    if (offset_bytes > data.size_bytes() - bytes) {
      throw Error(fmt::format("It needs {} bytes from byte {} of \"{}\", which has {}. Download that file again.",
                              bytes, offset_bytes, printable(location->second), data.size_bytes()));
    }
    return read_from(data, offset_bytes);
  }
  const auto copied = [&](std::span<const std::byte> from) {
    require_bytes(wanted, std::ssize(from));
    Tensor tensor = Tensor::allocate(dtype, wanted.shape());
    std::ranges::copy(from, tensor.data());
    return tensor;
  };
  if (fields.raw) {
    require_bytes(wanted, std::ssize(*fields.raw));
    if (bytes >= kLeastReadBytes) return read_from(file, fields.raw->data() - file.mapped().data());
    return copied(std::as_bytes(std::span(*fields.raw)));
  }
  if (dtype == DType::kFloat32) return copied(std::as_bytes(std::span(fields.floats)));
  if (dtype == DType::kFloat64) return copied(std::as_bytes(std::span(fields.doubles)));
  require_bytes(wanted, std::ssize(fields.integers) * size_bytes(dtype));
  Tensor tensor = Tensor::allocate(dtype, wanted.shape());
  for (int64_t i = 0; i < tensor.elements(); ++i) {
    std::memcpy(tensor.data() + i * size_bytes(dtype), &fields.integers[i], size_bytes(dtype));  // The low bytes.
  }
  return tensor;
}

}  // namespace

StoredTensor read_tensor(Message message, os::InputFile& file, const std::filesystem::path& path) {
  const Fields fields = read_fields(message);
  StoredTensor stored{fields.name, fields.type_code, {}};
  const std::optional<DType> dtype = dtype_of_code(fields.type_code);
  if (!dtype) return stored;
  try {
    stored.tensor = read_data(fields, *dtype, file, path);
  } catch (const OutOfMemoryError&) {
    throw;
  } catch (const Error& error) {
    throw Error(fmt::format("The tensor \"{}\" cannot be read. {}", printable(fields.name), error.what()));
  }
  if (dtype == DType::kBool) {
    for (uint8_t& truth : std::span(stored.tensor.data<uint8_t>(), stored.tensor.elements())) truth = truth != 0;
  }
  return stored;
}

}  // namespace headrace::onnx
