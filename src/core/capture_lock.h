// CUDA fails a wait for the whole GPU while any thread is recording a graph, and spoils that recording too.
#pragma once

#include <mutex>

namespace headrace {

// Held while the engine records, and around each such wait that its device's own mutex does not already keep apart.
inline std::unique_lock<std::mutex> lock_out_captures() {
  static auto* const mutex = new std::mutex;  // Pages may be freed after static destructors have run.
  return std::unique_lock(*mutex);
}

}  // namespace headrace
