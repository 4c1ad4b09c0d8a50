// Digests everything that can be reached from a Python object, by value. It runs before every replay, over some 40,000
// attributes for SDXL, which is why it is not Python. headrace/capture/fingerprint.py says how each type is read.
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <bit>
#include <deque>
#include <string_view>
#include <utility>

#include "address_map.h"
#include "bindings.h"
#include "core/layout.h"
#include "trail.h"

namespace headrace {
namespace {

enum class Reading : uint8_t {
  kIgnored,
  kIdentity,
  kOpaque,
  kTensor,
  kBuffer,
  kReference,
  kVariable,
  kObject,
  kContainer
};

// Well inside the C stack of a thread.
constexpr int kMaxDepth = 500;
constexpr uint64_t kOddConstant = 0xA0761D6478BD642F;
// Guesses at where things lie, which serve only to prefetch them: how far before an instance its dict's address is,
// which of a dict's words point to its keys and values, and the sizes of a dict, of its table and of what a tensor's
// first field points to.
constexpr size_t kDictPointerBytes = 24;
constexpr size_t kDictKeysWord = 4, kDictValuesWord = 5;
constexpr size_t kDictBytes = 80, kDictHeaderBytes = 128, kDictEntryBytes = 16;
constexpr size_t kTensorBytes = 256;

// Two independent 64-bit lanes, each a multiply-and-fold hash.
class Digest {
 public:
  void add(uint64_t word) {
    lanes_[0] = mix(lanes_[0] ^ word, 0x9E3779B97F4A7C15) + 0x2545F4914F6CDD1D;
    lanes_[1] = mix(lanes_[1] + word, 0xD1B54A32D192ED03) ^ 0x8CB92BA72F3D8DD7;
  }
  void add(char tag, uint64_t word) {
    add(static_cast<uint64_t>(tag));
    add(word);
  }
  nb::bytes bytes() const { return nb::bytes(lanes_.data(), sizeof lanes_); }

 private:
  static uint64_t mix(uint64_t a, uint64_t b) {
    const __uint128_t product = static_cast<__uint128_t>(a) * b;
    return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
  }

  std::array<uint64_t, 2> lanes_{1, 2};
};

// Stands in a module's attributes for the length of a capture. Snapshots do not see it, nor the name that it is under.
struct Overlay {
  nb::object function;
};

struct Snapshot {
  nb::bytes digest;
  nb::list tensors;
  nb::list addresses;
  nb::list buffers;
  nb::list anchors;
  nb::object opaque = nb::none();
  bool needs_grad = false;
  bool has_hooks = false;
  // Everything with more than one reference, and the position at which it was met.
  AddressMap<uint64_t> shared;
  // Keeps those addresses from being reused.
  std::vector<nb::object> held;
};

class Walker {
 public:
  Walker(Snapshot& snapshot, nb::handle root, nb::handle classify, Trail* trail, bool reads_classes, nb::handle label)
      : snapshot_(snapshot), classify_(classify), trail_(trail), reads_classes_(reads_classes), label_(label) {
    walk(root);
    snapshot.digest = digest_.bytes();
  }

  static void learn_interpreter() {
    ordered_dict_type_ = builtin_type("collections", "OrderedDict");
    function_type_ = builtin_type("types", "FunctionType");
    dict_words_ = nb::cast<size_t>(nb::dict().type().attr("__basicsize__")) / sizeof(void*);
  }

 private:
  struct Rule {
    Reading reading;
    std::vector<nb::object> attributes;
    bool has_dict;
    bool is_class_added = false;
  };

  static uint64_t hash_of(PyObject* text) { return PyObject_Hash(text); }

  // A word that says all about the object, or 0. Most of a module's attributes are empty tables of hooks.
  static uint64_t summary_of(PyObject* object) {
    const PyTypeObject* const type = Py_TYPE(object);
    if (type == ordered_dict_type_ || type == &PyDict_Type) return PyDict_Size(object) == 0 ? 'd' : 0;
    if (object == Py_None || type == &PyBool_Type) return reinterpret_cast<uintptr_t>(object);
    return type == &PySet_Type && PySet_Size(object) == 0 ? 'e' : 0;
  }

  void walk(nb::handle handle) {
    PyObject* const object = handle.ptr();
    const PyTypeObject* const type = Py_TYPE(object);
    if (type == &PyUnicode_Type) return digest_.add('s', hash_of(object));
    if (const uint64_t summary = summary_of(object)) return digest_.add(summary);
    if (type == &PyFloat_Type) return digest_.add('f', std::bit_cast<uint64_t>(PyFloat_AsDouble(object)));
    if (type == &PyLong_Type) return add_integer(handle);
    if (depth_ == kMaxDepth) return add_opaque(handle);
    // Another thread can run whenever the walk calls Python, and drop what it is reading.
    const nb::object alive = nb::borrow(handle);
    ++depth_;
    if (type == &PyTuple_Type) {
      add_tuple(handle);
    } else if (PyType_Check(object)) {
      add_class(handle);
    } else {
      add_instance(handle);
    }
    --depth_;
  }

  void add_integer(nb::handle integer) {
    int overflow = 0;
    digest_.add('i', PyLong_AsLongLongAndOverflow(integer.ptr(), &overflow));
    if (overflow != 0) walk(nb::repr(integer));
  }

  void add_tuple(nb::handle tuple) {
    if (!PyTuple_Check(tuple.ptr())) return add_opaque(tuple);
    const Py_ssize_t size = PyTuple_Size(tuple.ptr());
    digest_.add('t', size);
    for (Py_ssize_t i = 0; i < size; ++i) walk(PyTuple_GetItem(tuple.ptr(), i));
  }

  // True the first time. An anchored object outlives the digest, so no other can take its address.
  bool add_identity(nb::handle object) {
    digest_.add('p', reinterpret_cast<uintptr_t>(object.ptr()));
    if (!anchored_.try_emplace(object.ptr(), true).second) return false;
    snapshot_.anchors.append(object);
    return true;
  }

  void add_opaque(nb::handle object) {
    add_identity(object);
    if (!in_class_ && snapshot_.opaque.is_none()) snapshot_.opaque = nb::borrow(object.type());
  }

  // Hosts patch methods for a whole class, and models read class attributes.
  void add_class(nb::handle type) {
    if (!add_identity(type) || !reads_classes_ ||
        (PyType_GetFlags(reinterpret_cast<PyTypeObject*>(type.ptr())) & Py_TPFLAGS_IMMUTABLETYPE) != 0) {
      return;
    }
    const bool was_in_class = std::exchange(in_class_, true);
    // A copy, since classifying an instance can add a cache to its class.
    const nb::list items(type.attr("__dict__").attr("items")());
    for (const nb::handle item : items) {
      const nb::handle name = PyTuple_GetItem(item.ptr(), 0);
      const nb::handle value = PyTuple_GetItem(item.ptr(), 1);
      if (std::string_view(nb::str(name).c_str()).starts_with("__") && Py_TYPE(value.ptr()) != function_type_) continue;
      walk(name);
      // A class that is merely named, such as a model's config class, has no say in the call.
      PyType_Check(value.ptr()) ? static_cast<void>(add_identity(value)) : walk(value);
    }
    walk(type.attr("__bases__"));
    in_class_ = was_in_class;
  }

  Rule& rule_for(nb::handle type) {
    if (Rule* const* known = rule_of_type_.find(type.ptr())) return **known;
    auto [reading, attributes, has_dict] =
        nb::cast<std::tuple<Reading, std::vector<nb::object>, bool>>(classify_(type));
    rules_.push_back({reading, std::move(attributes), has_dict});
    rule_of_type_.try_emplace(type.ptr(), &rules_.back());
    return rules_.back();
  }

  // False if the object was met before, in which case the digest says where.
  bool is_new(nb::handle object, const Rule& rule) {
    ++position_;
    // One reference is its owner's and one the walk's. Only a weak one could lead back, and only to an instance.
    if (!rule.has_dict && Py_REFCNT(object.ptr()) == 2) return true;
    const auto [met, inserted] = snapshot_.shared.try_emplace(object.ptr(), position_);
    inserted ? snapshot_.held.push_back(nb::borrow(object)) : digest_.add('r', met);
    return inserted;
  }

  void add_instance(nb::handle object) {
    Rule& rule = rule_for(object.type());
    if (rule.reading == Reading::kIgnored) return digest_.add('-');
    if (rule.reading == Reading::kIdentity) return static_cast<void>(add_identity(object));
    if (rule.reading == Reading::kOpaque) return add_opaque(object);
    if (!is_new(object, rule)) return;
    if (rule.reading == Reading::kTensor) {
      add_identity(object.type());
      add_tensor(object);
    } else if (std::exchange(rule.is_class_added, true)) {
      digest_.add('p', reinterpret_cast<uintptr_t>(object.type().ptr()));
    } else {
      add_class(object.type());
    }
    if (rule.reading == Reading::kBuffer) add_buffer(object);
    if (rule.reading == Reading::kReference) walk(object());
    if (rule.reading == Reading::kVariable) {
      add_identity(object);  // For its default.
      walk(object.attr("get")(nb::ellipsis()));
    }
    if (rule.reading == Reading::kContainer) add_items(object);
    for (const nb::object& name : rule.attributes) walk(nb::getattr(object, name, Py_Ellipsis));
    if (rule.has_dict) {
      trail_.pass(reinterpret_cast<const char*>(object.ptr()) - kDictPointerBytes);
      const nb::object dict = nb::steal(PyObject_GenericGetDict(object.ptr(), nullptr));
      if (!dict.is_valid()) throw nb::python_error();
      add_items(dict);
    }
  }

  void add_entries(PyObject* dict) {
    trail_.pass(dict, kDictBytes);
    if (dict_words_ > kDictValuesWord) {
      const auto* words = reinterpret_cast<const void* const*>(dict);
      const void* entries = words[kDictValuesWord] != nullptr ? words[kDictValuesWord] : words[kDictKeysWord];
      trail_.pass(entries, kDictHeaderBytes + PyDict_Size(dict) * kDictEntryBytes);
    }
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t position = 0; PyDict_Next(dict, &position, &key, &value) != 0;) {
      trail_.pass(&value->ob_type);
      trail_.pass(&value[1]);  // A container's size, which may be on the next cache line.
      if (!PyUnicode_CheckExact(key)) {
        // Walking this key may call Python, and so let another thread drop the value.
        const nb::object alive = nb::borrow(value);
        walk(key);
        walk(value);
      } else if (const uint64_t summary = summary_of(value)) {
        digest_.add(hash_of(key) + summary * kOddConstant);
      } else if (Py_TYPE(value) != overlay_type_ && !(key == label_.ptr() && PyUnicode_CheckExact(value))) {
        trail_.pass(key);
        const uint64_t name = hash_of(key);
        snapshot_.has_hooks |= name == forward_hooks_ || name == forward_pre_hooks_;
        digest_.add('k', name);
        walk(value);
      }
    }
  }

  void add_items(nb::handle container) {
    if (PyDict_CheckExact(container.ptr())) {
      add_entries(container.ptr());
    } else if (PyList_CheckExact(container.ptr())) {
      for (const nb::handle item : container) walk(item);
    } else {
      // A copy, since these refuse to be iterated while another thread changes them.
      const nb::list items(PyDict_Check(container.ptr()) ? container.attr("items")() : nb::borrow(container));
      for (const nb::handle item : items) walk(item);
    }
    digest_.add(']');
  }

  void add_buffer(nb::handle object) {
    snapshot_.buffers.append(object);
    const nb::object bytes = nb::steal(PyBytes_FromObject(object.ptr()));
    if (bytes.is_valid()) return digest_.add('b', PyObject_Hash(bytes.ptr()));
    PyErr_Clear();
    add_opaque(object);
  }

  // A tensor's values and address are run-time inputs. Only what a plan is built on goes into the digest.
  void add_tensor(nb::handle tensor) {
    trail_.pass(*reinterpret_cast<void* const*>(&tensor.ptr()[1]), kTensorBytes);
    uint64_t address = 0;
    try {
      add_identity(tensor.attr(dtype_));
      add_tuple(tensor.attr(shape_));
      add_tuple(tensor.attr(stride_)());
      walk(tensor.attr(get_device_)());
      walk(tensor.attr(is_neg_)());
      const nb::object requires_grad = tensor.attr(requires_grad_);
      walk(requires_grad);
      snapshot_.needs_grad = snapshot_.needs_grad || requires_grad.is(Py_True);
      address = nb::cast<uint64_t>(tensor.attr(data_ptr_)());
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) throw;
      add_opaque(tensor);  // Sparse, nested or otherwise without plain memory.
    }
    int64_t alignment = address == 0 ? 0 : alignment_of(address);
    if (alignment % kVectorBytes != 0 && is_shorter_than_a_vector(nb::cast<int64_t>(tensor.attr("nbytes")))) {
      alignment = kVectorBytes;
    }
    digest_.add('a', alignment);
    snapshot_.tensors.append(tensor);
    snapshot_.addresses.append(address);
  }

  static nb::object interned(const char* name) { return nb::steal(PyUnicode_InternFromString(name)); }

  // For types that the stable ABI does not name. They live as long as the interpreter.
  static const PyTypeObject* builtin_type(const char* module, const char* name) {
    return reinterpret_cast<PyTypeObject*>(nb::object(nb::module_::import_(module).attr(name)).ptr());
  }

  static inline const PyTypeObject *ordered_dict_type_ = nullptr, *function_type_ = nullptr;
  static inline size_t dict_words_ = 0;

  Snapshot& snapshot_;
  nb::handle classify_;
  TrailFollower trail_;
  bool reads_classes_;
  nb::handle label_;
  Digest digest_;
  std::deque<Rule> rules_;
  AddressMap<Rule*> rule_of_type_;
  AddressMap<bool> anchored_;
  uint64_t position_ = 0;
  int depth_ = 0;
  bool in_class_ = false;
  nb::object dtype_ = interned("dtype"), shape_ = interned("shape"), stride_ = interned("stride"),
             get_device_ = interned("get_device"), is_neg_ = interned("is_neg"),
             requires_grad_ = interned("requires_grad"), data_ptr_ = interned("data_ptr");
  uint64_t forward_hooks_ = hash_of(interned("_forward_hooks").ptr());
  uint64_t forward_pre_hooks_ = hash_of(interned("_forward_pre_hooks").ptr());
  const PyTypeObject* overlay_type_ = reinterpret_cast<PyTypeObject*>(nb::type<Overlay>().ptr());
};

}  // namespace

void bind_snapshot(nb::module_& module) {
  Walker::learn_interpreter();
  nb::enum_<Reading>(module, "Reading")
      .value("IGNORED", Reading::kIgnored)
      .value("IDENTITY", Reading::kIdentity)
      .value("OPAQUE", Reading::kOpaque)
      .value("TENSOR", Reading::kTensor)
      .value("BUFFER", Reading::kBuffer)
      .value("REFERENCE", Reading::kReference)
      .value("VARIABLE", Reading::kVariable)
      .value("OBJECT", Reading::kObject)
      .value("CONTAINER", Reading::kContainer);
  nb::class_<Trail>(module, "Trail").def(nb::init<>());
  nb::class_<Overlay>(module, "Overlay")
      .def(nb::init<nb::object>())
      .def("__call__", [](const Overlay& self, const nb::args& args, const nb::kwargs& kwargs) {
        return self.function(*args, **kwargs);
      });
  nb::class_<Snapshot>(module, "Snapshot")
      .def(
          "__init__",
          [](Snapshot* self, nb::handle root, nb::handle classify, Trail* trail, bool reads_classes, nb::handle label) {
            new (self) Snapshot();
            try {
              const Walker walker(*self, root, classify, trail, reads_classes, label);
            } catch (...) {
              self->~Snapshot();
              throw;
            }
          },
          nb::arg("root"), nb::arg("classify"), nb::arg("trail").none() = nb::none(), nb::arg("reads_classes") = true,
          nb::arg("label").none() = nb::none())
      .def_ro("digest", &Snapshot::digest)
      .def_ro("tensors", &Snapshot::tensors)
      .def_ro("addresses", &Snapshot::addresses)
      .def_ro("buffers", &Snapshot::buffers)
      .def_ro("anchors", &Snapshot::anchors)
      .def_ro("opaque", &Snapshot::opaque)
      .def_ro("needs_grad", &Snapshot::needs_grad)
      .def_ro("has_hooks", &Snapshot::has_hooks)
      .def("shares", [](const Snapshot& self, nb::handle object) { return self.shared.find(object.ptr()) != nullptr; });
}

}  // namespace headrace
