// A hash table by address that only grows. Its entries lie in one block, where the standard ones allocate each.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

namespace headrace {

template <class T>
class AddressMap {
 public:
  const T* find(const void* address) const {
    const Entry& entry = entries_[place_for(address)];
    return entry.address == nullptr ? nullptr : &entry.value;
  }

  // The value that the address has now, and whether it is new.
  std::pair<T, bool> try_emplace(const void* address, T value) {
    Entry& entry = entries_[place_for(address)];
    if (entry.address != nullptr) return {entry.value, false};
    entry = {address, value};
    if (2 * ++count_ > entries_.size()) grow();
    return {value, true};
  }

 private:
  struct Entry {
    const void* address = nullptr;
    T value{};
  };

  size_t place_for(const void* address) const {
    const size_t mask = entries_.size() - 1;
    size_t place = (reinterpret_cast<uintptr_t>(address) * 0x9E3779B97F4A7C15 >> 32) & mask;
    while (entries_[place].address != nullptr && entries_[place].address != address) place = (place + 1) & mask;
    return place;
  }

  void grow() {
    for (const Entry& entry : std::exchange(entries_, std::vector<Entry>(4 * entries_.size()))) {
      if (entry.address != nullptr) entries_[place_for(entry.address)] = entry;
    }
  }

  std::vector<Entry> entries_ = std::vector<Entry>(128);
  size_t count_ = 0;
};

}  // namespace headrace
