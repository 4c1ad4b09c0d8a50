#include "onnx/reader.h"

#include <fmt/core.h>

#include <unordered_map>

#include "onnx/operator.h"
#include "onnx/tensor_reader.h"

namespace headrace::onnx {
namespace {

constexpr int64_t kMostFileBytes = (int64_t{1} << 31) - 1;  // Protobuf's own limit.
constexpr size_t kMostValues = size_t{1} << 20;             // And as many nodes.
constexpr size_t kMostAttributes = 64;
constexpr int kDeepestNesting = 16;

bool is_standard(std::string_view domain) { return domain.empty() || domain == "ai.onnx"; }

bool has_word(std::string_view words, std::string_view word) {
  for (size_t start = 0; start < words.size();) {
    const size_t end = std::min(words.find(' ', start), words.size());
    if (words.substr(start, end - start) == word) return true;
    start = end + 1;
  }
  return false;
}

// The last field of that number, which is a message or a text.
std::optional<std::string_view> field_of(std::string_view bytes, uint32_t tag) {
  std::optional<std::string_view> found;
  for (Message message(bytes.data(), bytes.size()); message.next(tag, protozero::pbf_wire_type::length_delimited);) {
    found = read_text(message);
  }
  return found;
}

int64_t number_of(std::string_view bytes, uint32_t tag, int64_t otherwise) {
  for (Message message(bytes.data(), bytes.size()); message.next(tag, protozero::pbf_wire_type::varint);) {
    otherwise = message.get_int64();
  }
  return otherwise;
}

// What to say of a file that does not parse.
std::string diagnose(std::string_view bytes) {
  if (bytes.empty()) return "It is empty. Download it again.";
  if (bytes.starts_with("version https://git-lfs"))
    return "It is a Git LFS pointer. Fetch the model with git lfs pull.";
  if (bytes.starts_with("PK")) return "It is a zip archive, such as a PyTorch checkpoint. Export the model to ONNX.";
  if (bytes.starts_with('{')) return "It is JSON, such as a model's settings. Name the .onnx file.";
  if (bytes.starts_with('<')) return "It is a web page. Download the model again, from its raw address.";
  return fmt::format("Its {} bytes are not an ONNX model, or are cut short. Download or export it again.",
                     bytes.size());
}

class Reader {
 public:
  explicit Reader(const std::filesystem::path& path) : path_(path), file_(path) {}

  Network read() && {
    if (file_.size_bytes() > kMostFileBytes) throw Error("It is over 2 GiB. Save its weights as external data.");
    const std::string_view bytes = file_.mapped();
    try {
      read_model({bytes.data(), bytes.size()});
    } catch (const protozero::exception&) {
      throw Error(diagnose(bytes));
    }
    report_unsupported();
    for (const auto& [name, slot] : slots_) {
      if (!is_filled_[slot]) throw Error(fmt::format("Nothing in it makes the value \"{}\".", printable(name)));
    }
    if (network_.outputs.empty()) throw Error("It has no outputs.");
    return std::move(network_);
  }

 private:
  void read_model(Message message) {
    std::optional<Message> graph;
    std::optional<int64_t> opset;
    while (message.next()) {
      switch (message.tag_and_type()) {
        case bytes_field(7): graph = message.get_message(); break;
        case bytes_field(8):
          if (const std::string_view entry = read_text(message); is_standard(field_of(entry, 1).value_or(""))) {
            opset = number_of(entry, 2, 0);
          }
          break;
        case bytes_field(14): network_.metadata.emplace(read_entry(message.get_message())); break;
        default: message.skip();
      }
    }
    if (!graph || !opset) throw Error(diagnose(file_.mapped()));
    if (*opset < kOldestOpset || *opset > kNewestOpset) ++unsupported_[fmt::format("opset {}", *opset)];
    read_graph(*graph);
  }

  void read_graph(Message message) {
    std::vector<std::string_view> inputs;
    while (message.next()) {
      switch (message.tag_and_type()) {
        case bytes_field(1): read_node(read_text(message)); break;
        case bytes_field(5): {
          const StoredTensor stored = read_stored(message.get_message());
          const Slot slot = fill(stored.name);
          network_.constants[slot] = stored.tensor;
          break;
        }
        case bytes_field(11): inputs.push_back(read_text(message)); break;
        case bytes_field(12): {
          const std::string_view output = read_text(message);
          network_.outputs.push_back(read_info(output));
          network_.output_slots.push_back(slot_of(field_of(output, 1).value_or("")));
          break;
        }
        case bytes_field(15): ++unsupported_["sparse tensors"]; [[fallthrough]];
        default: message.skip();
      }
    }
    for (const std::string_view input : inputs) {
      const std::string_view name = field_of(input, 1).value_or("");
      const Slot slot = slot_of(name);
      if (network_.constants[slot]) continue;  // Some exporters list the weights among the inputs.
      network_.inputs.push_back(read_info(input));
      network_.input_slots.push_back(fill(name));
    }
  }

  // A ValueInfoProto.
  TensorInfo read_info(std::string_view bytes) {
    TensorInfo info{.name = std::string(field_of(bytes, 1).value_or(""))};
    const std::string_view any_type = field_of(bytes, 2).value_or("");
    const std::optional<std::string_view> type = field_of(any_type, 1);
    if (!type) {
      if (!any_type.empty()) ++unsupported_["inputs or outputs that are not tensors"];
      return info;
    }
    const int64_t code = number_of(*type, 1, 0);
    if (code != 0 && !dtype_of_code(code)) ++unsupported_["the dtype " + name_of_code(code)];
    info.dtype = dtype_of_code(code).value_or(DType::kFloat32);
    if (const std::optional<std::string_view> shape = field_of(*type, 2)) {
      info.shape.emplace();
      for (Message sizes(shape->data(), shape->size()); sizes.next(1, protozero::pbf_wire_type::length_delimited);) {
        info.shape->push_back(std::max(number_of(read_text(sizes), 1, TensorInfo::kAnySize), TensorInfo::kAnySize));
      }
    }
    return info;
  }

  StoredTensor read_stored(Message message) {
    StoredTensor stored = read_tensor(message, file_, path_);
    if (!stored.tensor) ++unsupported_["the dtype " + name_of_code(stored.type_code)];
    return stored;
  }

  const Operator* operator_of(std::string_view node) {
    const std::string_view name = field_of(node, 4).value_or("");
    const std::string_view domain = field_of(node, 7).value_or("");
    const Operator* op = is_standard(domain) && !name.starts_with(kOwnPrefix) ? find_operator(name) : nullptr;
    if (op == nullptr) ++unsupported_[(is_standard(domain) ? "" : printable(domain) + ".") + printable(name)];
    return op;
  }

  // No op with a subgraph is supported, but the list should name those inside too.
  void survey_subgraphs(std::string_view node, int depth) {
    if (depth > kDeepestNesting) throw Error(fmt::format("Its subgraphs nest over {} deep.", kDeepestNesting));
    constexpr auto kBytes = protozero::pbf_wire_type::length_delimited;
    for (Message attributes(node.data(), node.size()); attributes.next(5, kBytes);) {
      const std::string_view graph = field_of(read_text(attributes), 6).value_or("");
      for (Message nodes(graph.data(), graph.size()); nodes.next(1, kBytes);) {
        const std::string_view inner = read_text(nodes);
        if (operator_of(inner) == nullptr) survey_subgraphs(inner, depth + 1);
      }
    }
  }

  void read_node(std::string_view bytes) {
    NetworkNode node{.op = operator_of(bytes)};
    if (node.op == nullptr) return survey_subgraphs(bytes, 0);
    for (Message message(bytes.data(), bytes.size()); message.next();) {
      switch (message.tag_and_type()) {
        case bytes_field(1):
        case bytes_field(2): {
          const bool is_input = message.tag() == 1;
          const std::string_view name = read_text(message);
          (is_input ? node.inputs : node.outputs)
              .push_back(name.empty() ? kNoSlot
                         : is_input   ? slot_of(name)
                                      : fill(name));
          if (!is_input && node.name.empty()) node.name = name;
          break;
        }
        case bytes_field(3):
          if (const std::string_view name = read_text(message); !name.empty()) node.name = name;
          break;
        case bytes_field(5): node.attributes.push_back(read_attribute(message.get_message())); break;
        default: message.skip();
      }
      if (node.attributes.size() > kMostAttributes)
        throw Error(fmt::format("A node has over {} attributes.", kMostAttributes));
    }
    note_refusals(node);
    if (network_.nodes.size() == kMostValues) throw Error(fmt::format("It has over {} nodes.", kMostValues));
    network_.nodes.push_back(std::move(node));
  }

  void note_refusals(const NetworkNode& node) {
    for (const Attribute& attribute : node.attributes) {
      if (has_word(node.op->attributes, attribute.name)) continue;
      ++unsupported_[fmt::format("{} with {}", node.op->name, printable(attribute.name))];
    }
    try {
      const std::string refusal = node.op->refusal == nullptr ? "" : node.op->refusal(node);
      if (!refusal.empty()) ++unsupported_[fmt::format("{} {}", node.op->name, refusal)];
    } catch (const ShapeError& error) {
      throw Error(fmt::format("The {} node \"{}\" is unsound. {}", node.op->name, printable(node.name), error.what()));
    }
  }

  Attribute read_attribute(Message message) {
    Attribute attribute;
    int64_t kind = 0;
    while (message.next()) {
      switch (message.tag_and_type()) {
        case bytes_field(1): attribute.name = read_text(message); break;
        case float_field(2):
        case float_field(7): attribute.floats.push_back(message.get_float()); break;
        case bytes_field(7): append_all(attribute.floats, message.get_packed_float()); break;
        case number_field(3):
        case number_field(8): attribute.integers.push_back(message.get_int64()); break;
        case bytes_field(8): append_all(attribute.integers, message.get_packed_int64()); break;
        case bytes_field(4):
        case bytes_field(9): attribute.texts.emplace_back(read_text(message)); break;
        case bytes_field(5): attribute.tensor = read_stored(message.get_message()).tensor; break;
        case number_field(20): kind = message.get_int64(); break;
        default: message.skip();
      }
    }
    // Writers that follow proto3 leave out a number that is zero.
    if (kind == 1 && attribute.floats.empty()) attribute.floats = {0};
    if (kind == 2 && attribute.integers.empty()) attribute.integers = {0};
    return attribute;
  }

  Slot slot_of(std::string_view name) {
    const auto [entry, is_new] = slots_.try_emplace(name);
    if (!is_new) return entry->second;
    if (slots_.size() > kMostValues) throw Error(fmt::format("It has over {} values.", kMostValues));
    is_filled_.push_back(false);
    return entry->second = network_.add_slot();
  }

  Slot fill(std::string_view name) {
    const Slot slot = slot_of(name);
    if (is_filled_[slot] && unsupported_.empty()) {
      throw Error(fmt::format("It makes the value \"{}\" twice.", printable(name)));
    }
    is_filled_[slot] = true;
    return slot;
  }

  void report_unsupported() const {
    if (unsupported_.empty()) return;
    std::string list;
    for (const auto& [what, count] : unsupported_) {
      list += (list.empty() ? "" : ", ") + what + (count > 1 ? fmt::format(" ({} times)", count) : "");
    }
    throw Error(fmt::format(
        "It uses what Headrace does not support: {}. Export it without these, unquantised and for an opset from {} "
        "to {}; Model.supported_ops() lists the ops.",
        list, kOldestOpset, kNewestOpset));
  }

  const std::filesystem::path& path_;
  os::InputFile file_;
  Network network_;
  std::unordered_map<std::string_view, Slot> slots_;
  std::vector<bool> is_filled_;
  std::map<std::string, int64_t> unsupported_;
};

}  // namespace

Network read_network(const std::filesystem::path& path) { return Reader(path).read(); }

}  // namespace headrace::onnx
