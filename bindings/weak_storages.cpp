// Tells whether a model's storages are still where they were. The GPU is idle until this is known, and asking each of
// SDXL's through Python takes half a millisecond.
#include <nanobind/stl/optional.h>

#include <optional>
#include <vector>

#include "bindings.h"

namespace headrace {
namespace {

// A storage's Python object points to its body in C++, which has the address of the memory among its first words.
constexpr int kSearchedWords = 4;

uintptr_t start_of(nb::handle storage) { return nb::cast<uintptr_t>(storage.attr("data_ptr")()); }

// Null if PyTorch keeps it somewhere else.
const uintptr_t* find_word(const void* object, int count, uintptr_t value) {
  const auto* words = static_cast<const uintptr_t*>(object);
  for (int i = 0; i < count; ++i) {
    if (words[i] == value) return &words[i];
  }
  return nullptr;
}

class WeakStorage {
 public:
  explicit WeakStorage(nb::handle storage)
      : reference_(storage), body_(nb::cast<uintptr_t>(storage.attr("_cdata"))), start_(start_of(storage)) {
    const int object_words = nb::cast<int>(storage.type().attr("__basicsize__")) / static_cast<int>(sizeof(void*));
    body_word_ = find_word(storage.ptr(), object_words, body_);
    // NOLINTNEXTLINE(performance-no-int-to-ptr): PyTorch hands addresses over as integers.
    start_word_ = find_word(reinterpret_cast<const void*>(body_), kSearchedWords, start_);
  }

  void prefetch() const {
    __builtin_prefetch(reference_.ptr());
    __builtin_prefetch(body_word_);
    __builtin_prefetch(start_word_);
  }

  // None if it has died or moved. Each word is read only once it is known that its owner lives.
  nb::object get() const {
    nb::object storage = reference_();
    if (storage.is_none()) return storage;
    const bool looks_unmoved = body_word_ && start_word_ && *body_word_ == body_ && *start_word_ == start_;
    return looks_unmoved || start_of(storage) == start_ ? storage : nb::none();
  }

 private:
  nb::weakref reference_;
  uintptr_t body_, start_;
  const uintptr_t *body_word_ = nullptr, *start_word_ = nullptr;
};

struct WeakStorages {
  std::vector<WeakStorage> entries;

  explicit WeakStorages(const nb::iterable& storages) {
    for (const nb::handle storage : storages) entries.emplace_back(storage);
  }

  std::optional<nb::list> hold() const {
    constexpr size_t kAhead = 12;
    nb::list storages;
    for (size_t i = 0; i < entries.size(); ++i) {
      if (i + kAhead < entries.size()) entries[i + kAhead].prefetch();
      const nb::object storage = entries[i].get();
      if (storage.is_none()) return {};
      storages.append(storage);
    }
    return storages;
  }
};

}  // namespace

void bind_weak_storages(nb::module_& module) {
  nb::class_<WeakStorages>(module, "WeakStorages")
      .def(nb::init<const nb::iterable&>())
      .def("hold", &WeakStorages::hold);
}

}  // namespace headrace
