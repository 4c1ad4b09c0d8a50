// The engine's exceptions. Each message names the cause, the numbers and the remedy.
#pragma once

#include <stdexcept>

namespace headrace {

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// An op was given operands whose shapes or types it does not accept.
struct ShapeError : Error {
  using Error::Error;
};

// An index read at run time lies outside its table.
struct IndexError : Error {
  using Error::Error;
};

// A device, its driver or a library it needs is missing, too old or has failed.
struct DeviceError : Error {
  using Error::Error;
};

struct OutOfMemoryError : Error {
  using Error::Error;
};

// One of the engine's own invariants does not hold.
struct InternalError : Error {
  using Error::Error;
};

}  // namespace headrace
