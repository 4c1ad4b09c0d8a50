// The owner of a file descriptor.
#pragma once

#include <cerrno>
#include <string>
#include <system_error>
#include <utility>

namespace headrace::os {

class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_;
};

inline std::string describe_errno(int error = errno) { return std::generic_category().message(error); }

}  // namespace headrace::os
