#include "support/workspace.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>

namespace headrace::testing {
namespace {

constexpr int64_t kGuardBytes = 4096;

// Mapping device memory takes longer than most tests, so it is kept.
Arena& shared_arena(Backend& backend) {
  static auto& arenas = *new std::map<Backend*, std::unique_ptr<Arena>>;
  std::unique_ptr<Arena>& arena = arenas[&backend];
  if (!arena) arena = backend.make_arena();
  return *arena;
}

}  // namespace

int64_t Workspace::extend(int64_t bytes, int64_t alignment_bytes) {
  const int64_t start = std::max(round_up(std::ssize(before_), kBufferAlignmentBytes), kGuardBytes);
  const int64_t offset_bytes = start + alignment_bytes % kBufferAlignmentBytes;
  before_.resize(offset_bytes + bytes + kGuardBytes, kPoison);
  writable_.resize(before_.size());
  return offset_bytes;
}

Workspace::Id Workspace::add(const Layout& layout) {
  buffers_.push_back(
      {layout, extend(layout.span_bytes(), layout.alignment_bytes), element_offsets(layout.shape, layout.strides)});
  return buffers_.size() - 1;
}

Workspace::Id Workspace::add_input(const Layout& layout, const HostTensor& contents) {
  const Id id = add(layout);
  const Buffer& buffer = buffers_[id];
  const int64_t size = size_bytes(layout.dtype);
  for (size_t i = 0; i < contents.values.size(); ++i) {
    encode(layout.dtype, contents.values[i], &before_[buffer.offset_bytes + buffer.element_offsets[i] * size]);
  }
  return id;
}

Workspace::Id Workspace::add_output(const Layout& layout) {
  const Id id = add(layout);
  allow_writes(id);
  return id;
}

Workspace::Id Workspace::add_scratch(int64_t bytes) {
  buffers_.push_back({.offset_bytes = extend(bytes, kBufferAlignmentBytes)});
  std::fill_n(&writable_[buffers_.back().offset_bytes], bytes, 1);
  return buffers_.size() - 1;
}

void Workspace::allow_writes(Id id) {
  const Buffer& buffer = buffers_[id];
  const int64_t size = size_bytes(buffer.layout.dtype);
  for (const int64_t offset : buffer.element_offsets) {
    std::fill_n(&writable_[buffer.offset_bytes + offset * size], size, 1);
  }
}

void Workspace::reset(Queue queue) {
  arena_ = &shared_arena(backend_);
  if (arena_->size_bytes() < std::ssize(before_)) arena_->resize(std::ssize(before_));
  backend_.upload(queue, before_, arena_->base());
}

void Workspace::fetch(Queue queue) {
  backend_.synchronize(queue);
  after_.resize(before_.size());
  backend_.download(queue, arena_->base(), after_);
  for (int64_t at = 0; at < std::ssize(after_); ++at) {
    if (writable_[at] != 0 || after_[at] == before_[at]) continue;
    size_t id = 0;
    while (id + 1 < buffers_.size() && buffers_[id + 1].offset_bytes <= at) ++id;
    FAIL() << "A stray write, " << at - buffers_[id].offset_bytes << " bytes after the start of buffer " << id << " "
           << to_string(buffers_[id].layout.type());
  }
}

HostTensor Workspace::read(Id id) const {
  const Buffer& buffer = buffers_[id];
  const DType dtype = buffer.layout.dtype;
  HostTensor tensor{buffer.layout.type()};
  tensor.values.reserve(buffer.element_offsets.size());
  for (const int64_t offset : buffer.element_offsets) {
    tensor.values.push_back(decode(dtype, &after_[buffer.offset_bytes + offset * size_bytes(dtype)]));
  }
  return tensor;
}

}  // namespace headrace::testing
