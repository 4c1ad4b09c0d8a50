// A back end that leaves everything but the choice of kernels to another.
#pragma once

#include "runtime/backend.h"

namespace headrace::testing {

class ForwardingBackend : public Backend {
 public:
  explicit ForwardingBackend(Backend& inner) : inner_(inner) {}

  std::string description() const override { return inner_.description(); }
  Capabilities capabilities() const override { return inner_.capabilities(); }
  std::unique_ptr<Arena> make_arena() override { return inner_.make_arena(); }
  void submit(Queue queue, const std::function<void()>& work) override { inner_.submit(queue, work); }
  std::unique_ptr<Recording> record(const std::function<void(Queue)>& work) override { return inner_.record(work); }
  void upload(Queue queue, std::span<const std::byte> from, void* to) override { inner_.upload(queue, from, to); }
  void download(Queue queue, const void* from, std::span<std::byte> to) override { inner_.download(queue, from, to); }
  void synchronize(Queue queue) override { inner_.synchronize(queue); }

 protected:
  Backend& inner() const { return inner_; }

 private:
  Backend& inner_;
};

}  // namespace headrace::testing
