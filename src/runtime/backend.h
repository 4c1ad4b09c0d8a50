// What a device must provide. The runtime calls one back end from one thread at a time, though not always the same one.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "ops/capabilities.h"
#include "ops/op.h"

namespace headrace {

// Where work is queued, in order: the caller's CUDA stream. The CPU ignores it and finishes each call before returning.
struct Queue {
  uintptr_t handle = 0;
  bool operator==(const Queue&) const = default;
};

// One step of a plan, with everything but addresses. It lives only as long as the call to Backend::prepare.
struct KernelSpec {
  const Op& op;
  // In the op's positions; empty where an optional operand is left out.
  std::span<const std::optional<Layout>> operands;
  const Layout& result;
};

// Each pointer is to a tensor's first element, aligned as its Layout promised.
struct Launch {
  Queue queue;
  std::span<const void* const> operands;  // Null where left out.
  void* result = nullptr;                 // May equal an operand, where the op's may_overwrite allows it.
  void* scratch = nullptr;                // Aligned to kBufferAlignmentBytes; holds garbage.
};

// An op bound to sizes and layouts. It keeps no address and no copy of a weight from one launch to the next, and the
// same operands give the same bits on every launch.
class Kernel {
 public:
  virtual ~Kernel() = default;
  // Tells the implementations of one op apart, and starts with the op's name: "conv2d_winograd".
  virtual std::string_view name() const = 0;
  virtual int64_t scratch_bytes() const { return 0; }
  // Allocates nothing on the device and never waits for it.
  virtual void launch(const Launch& launch) const = 0;
};

// A range of device memory that grows and shrinks.
class Arena {
 public:
  virtual ~Arena() = default;
  // Aligned to kBufferAlignmentBytes. It changes in a resize only where the device cannot map pages in place.
  virtual std::byte* base() const = 0;
  virtual int64_t size_bytes() const = 0;
  // Makes the size at least `bytes`, and no more than the device's page size requires; contents are lost. Waits for
  // queued work before freeing memory. Throws OutOfMemoryError and stays usable if the device has too little.
  virtual void resize(int64_t bytes) = 0;
};

// Launches that can be queued again at once, with the addresses they had. Safe to destroy while still queued.
class Recording {
 public:
  virtual ~Recording() = default;
  virtual void replay(Queue queue) const = 0;
};

class Backend {
 public:
  virtual ~Backend() = default;
  // The hardware and the code path, for people: "NVIDIA H100 80GB HBM3 (sm_90a)".
  virtual std::string description() const = 0;
  virtual Capabilities capabilities() const = 0;
  virtual std::unique_ptr<Arena> make_arena() = 0;
  // Chooses a kernel by rule, in microseconds: no search and no compiler. Every step that satisfies its op's contract
  // gets one, whatever its sizes and alignment, and indexing is right past 2^31 elements.
  virtual std::unique_ptr<Kernel> prepare(const KernelSpec& spec) = 0;

  // Runs `work` with this device current on the calling thread. All launches and replays happen inside it. Work queued
  // by earlier calls comes first even if it went to another queue, since all of it shares one arena.
  virtual void submit(Queue queue, const std::function<void()>& work) = 0;
  // Notes, without running them, the launches that `work` makes on the queue it is handed. Called inside submit.
  virtual std::unique_ptr<Recording> record(const std::function<void(Queue)>& work) = 0;

  // `from` may be reused as soon as this returns.
  virtual void upload(Queue queue, std::span<const std::byte> from, void* to) = 0;
  // Returns when `to` is filled.
  virtual void download(Queue queue, const void* from, std::span<std::byte> to) = 0;
  // Waits for the queue, and throws what its kernels reported.
  virtual void synchronize(Queue queue) = 0;
};

}  // namespace headrace
