#include "graph/conv3d.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/error.h"
#include "graph/build.h"

namespace headrace::build {
namespace {

constexpr size_t kRank = 5;
constexpr int64_t kTime = 2;

Value absorb_padding(const Graph& graph, Value x, FrameWindow& window, Conv2d& conv) {
  const auto* pad = graph[x].as<Pad>();
  if (pad == nullptr || pad->before[0] + pad->after[0] + pad->before[1] + pad->after[1] > 0) return x;
  window.pad_before += pad->before[kTime];
  window.pad_after += pad->after[kTime];
  for (size_t i = 0; i < 2; ++i) {
    conv.pad_before[i] += pad->before[kTime + 1 + i];
    conv.pad_after[i] += pad->after[kTime + 1 + i];
  }
  return graph[x].operands[0];
}

// [batch, frames, height, width, channels] -> [batch * frames, height, width, channels]
Value as_images(Graph& graph, Value clips) {
  const Shape shape = graph.shape(clips);
  return reshape(graph, clips, {shape[0] * shape[1], shape[2], shape[3], shape[4]});
}

}  // namespace

Value conv3d(Graph& graph, Value x, Value weight, Value bias, FrameWindow window, Conv2d conv) {
  if (graph.type(x).rank() != kRank || graph.type(weight).rank() != kRank || window.stride < 1 || window.dilation < 1 ||
      std::min({window.pad_before, window.pad_after, conv.pad_before[0], conv.pad_before[1]}) < 0) {
    throw ShapeError("conv3d: it takes five axes, positive strides and dilations, and no negative padding.");
  }
  x = absorb_padding(graph, x, window, conv);
  const Shape taps = graph.shape(weight);
  const int64_t batch = graph.shape(x)[0];
  const int64_t padded = graph.shape(x)[kTime] + window.pad_before + window.pad_after;
  const int64_t reach = (taps[kTime] - 1) * window.dilation + 1;
  if (padded < reach) throw ShapeError(fmt::format("conv3d: a window of {} frames on only {}.", reach, padded));
  const int64_t frames = (padded - reach) / window.stride + 1;

  // Leading taps that never leave the padding are dropped: a causal convolution of a first frame is a 2D one.
  const int64_t last_start = (frames - 1) * window.stride;
  const int64_t dropped = std::clamp<int64_t>((window.pad_before - last_start) / window.dilation, 0, taps[kTime] - 1);
  window.pad_before -= dropped * window.dilation;
  conv.frame_taps = taps[kTime] - dropped;
  weight = reshape(graph, slice(graph, weight, kTime, dropped, conv.frame_taps),
                   {taps[0], taps[1], conv.frame_taps * taps[3], taps[4]});
  if (window.pad_before + window.pad_after > 0) {
    x = graph.add(Pad{.before = {0, 0, window.pad_before, 0, 0}, .after = {0, 0, window.pad_after, 0, 0}}, {x});
  }

  const Value clips = move_axis(graph, x, 1, 4);
  std::vector<Value> parts;
  const auto convolve = [&](Value some) {
    parts.push_back(graph.add(conv, {as_images(graph, some), weight, bias, kNoValue, kNoValue}));
  };
  if (conv.frame_taps == 1) convolve(slice(graph, clips, 1, 0, frames, window.stride));
  for (int64_t sample = 0; conv.frame_taps > 1 && sample < batch; ++sample) {
    const Value clip = slice(graph, clips, 0, sample, 1);
    if (window.stride == 1 && window.dilation == 1) {
      convolve(clip);
      continue;
    }
    for (int64_t frame = 0; frame < frames; ++frame) {
      convolve(slice(graph, clip, 1, frame * window.stride, conv.frame_taps, window.dilation));
    }
  }
  const Value images = concat(graph, parts, 0);
  const Shape shape = graph.shape(images);
  return move_axis(graph, reshape(graph, images, {batch, frames, shape[1], shape[2], shape[3]}), 4, 1);
}

}  // namespace headrace::build
