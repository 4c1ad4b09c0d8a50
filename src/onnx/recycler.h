// An allocator for objects that every run makes and frees by the thousand. malloc keeps only a few of each size at
// hand.
#pragma once

#include <new>
#include <utility>

namespace headrace::onnx {

// For std::allocate_shared. A block may be freed on another thread than the one that made it.
template <class T>
class Recycler {
 public:
  using value_type = T;

  Recycler() = default;
  template <class Other>
  Recycler(const Recycler<Other>& /*other*/) {}  // NOLINT: allocators convert implicitly
  bool operator==(const Recycler&) const = default;

  T* allocate(size_t /*one*/) {
    Spares& own = spares;
    if (own.first == nullptr) return static_cast<T*>(::operator new(sizeof(T)));
    ++own.room;
    return reinterpret_cast<T*>(std::exchange(own.first, own.first->next));
  }

  void deallocate(T* block, size_t /*one*/) {
    Spares& own = spares;
    if (own.room == 0) return ::operator delete(block);
    static thread_local const Emptier emptier;
    --own.room;
    own.first = new (block) Spare{own.first};
  }

 private:
  struct Spare {
    Spare* next;
  };
  // It has no destructor, so it still serves the objects that outlive the thread's Emptier.
  struct Spares {
    Spare* first = nullptr;
    size_t room = 2048;
  };
  struct Emptier {
    ~Emptier() {
      while (spares.first != nullptr) ::operator delete(std::exchange(spares.first, spares.first->next));
      spares.room = 0;
    }
  };

  static inline thread_local Spares spares{};
};

}  // namespace headrace::onnx
