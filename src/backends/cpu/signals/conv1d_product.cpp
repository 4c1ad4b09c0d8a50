// A 1D convolution as matrix products, direct or in Winograd's form, with Conv1d's whole prologue and epilogue.
// float32. Compute-bound from about 32 channels: Winograd's form leaves 1.33 multiply-adds for 3 taps, 2 for 5, 3 for 7
// and 4.6 for 11.
//
// A task takes a block of tiles and a few panels of output channels, and goes through the input channels in chunks
// that stay in its L2 cache. Where many blocks need the same weights, these are transformed once, into scratch. Where
// the weights outweigh x, each task transforms its own as it goes.
#include <limits>
#include <numeric>

#include "backends/cpu/signals/conv1d_kernel.h"
#include "backends/cpu/simd/multiply.h"
#include "backends/cpu/simd/pack.h"

namespace headrace::cpu {
namespace {

// All were measured with 512 KiB of L2 cache, and a third more or less changes little. The direct method has an eighth
// of the planes, and takes more rows and a deeper chunk at a time.
constexpr int64_t kTilesWithSharedWeights = 36;
constexpr int64_t kTilesWithOwnWeights = 96;
constexpr int64_t kDirectTileFactor = 3;
constexpr int64_t kDepthWithSharedWeights = 192;
constexpr int64_t kDepthWithOwnWeights = 64;
constexpr int64_t kDirectDepth = 256;
constexpr int64_t kMostPanelsInBand = 4;
constexpr int64_t kMostSharedFloats = 2 << 20;
constexpr int64_t kMostFloatsThatStay = 64 << 10;

// Planes that lie a power of two apart would compete for the same few places in the cache.
constexpr int64_t skewed(int64_t floats) { return padded(floats) + kPadFloats; }

Conv1dForm choose_form(const Conv1dPhases& phases, const Shape& weight) {
  Conv1dForm best{.segments = phases.taps, .stride = phases.stride, .dilation = phases.dilation};
  if (phases.stride > 1 || weight[0] < 16 || weight[1] < 16) return best;
  // Transforming a weight costs about as much as using it on this many tiles.
  constexpr int64_t kTilesForTransform = 4;
  const auto cost = [&](const Conv1dForm& form) {
    const int64_t tiles = ceil_div(phases.windows, form.tile() * form.interleaved()) * form.interleaved();
    return (tiles + kTilesForTransform) * form.planes() * form.segments;
  };
  for (int64_t taps = 2; taps <= std::min(phases.taps, Conv1dForm::kLongestSegment); ++taps) {
    const Conv1dForm form{taps, ceil_div(phases.taps, taps), 1, phases.dilation};
    if (cost(form) < cost(best)) best = form;
  }
  return best;
}

class ProductKernel final : public Conv1dKernel {
 public:
  using Conv1dKernel::Conv1dKernel;

  std::string_view name() const override {
    if (form_.is_direct()) return shares_weights_ ? "conv1d_direct_shared" : "conv1d_direct";
    return shares_weights_ ? "conv1d_winograd_shared" : "conv1d_winograd";
  }
  int64_t scratch_bytes() const override {
    return workers_.scratch_bytes() + (shares_weights_ ? all_weight_floats_ * size_bytes(DType::kFloat32) : 0);
  }

  void launch(const Launch& launch) const override {
    if (shares_weights_) {
      workers_.run(op().groups * panel_count_ * chunks_.count(), launch.scratch, [&](int64_t task, float* own) {
        const int64_t panel = task / chunks_.count();
        const int64_t chunk = task % chunks_.count();
        transform_weights(launch, panel, chunks_[chunk], own, shared_weights(launch, panel, chunk));
      });
    }
    workers_.run(tasks_, launch.scratch, [&](int64_t task, float* own) {
      const Range panels = bands_[task % bands_.count()];
      task /= bands_.count();
      const int64_t group = task % op().groups;
      task /= op().groups;
      const Range blocks = runs_[task % runs_.count()];
      for (int64_t block = blocks.begin; block < blocks.end(); ++block) {
        run(launch, task / runs_.count(), blocks_[block], {group * panel_count_ + panels.begin, panels.size}, own);
      }
    });
  }

 private:
  // Panels are numbered by group, then by columns, then by phase.
  int64_t group_of(int64_t panel) const { return panel / panel_count_; }
  int64_t phase_of(int64_t panel) const { return panel % phases().count; }
  Range columns_of(int64_t panel) const {
    const Range columns = columns_[panel % panel_count_ / phases().count];
    return {group_of(panel) * columns_.total + columns.begin, columns.size};
  }

  Planes shared_weights(const Launch& launch, int64_t panel, int64_t chunk) const {
    auto* all = reinterpret_cast<float*>(static_cast<std::byte*>(launch.scratch) + workers_.scratch_bytes());
    return {all + (chunk * op().groups * panel_count_ + panel) * form_.planes() * weight_plane_, weight_plane_};
  }

  // Writes a panel [segments, channels, columns] in each plane.
  void transform_weights(const Launch& launch, int64_t panel, Range channels, float* packed, Planes to) const {
    const Range columns = columns_of(panel);
    const int64_t tap_stride = stride(Conv1d::kWeight, 2);
    const Matrix first_tap = matrix(launch, Conv1d::kWeight, 1, 0).column_block(columns);
    const int64_t taps = phases().taps;
    if (taps == 1 && !op().transposed) return pack(first_tap.row_block(channels), to.data, kPanelColumns);
    // In PyTorch's layout, channels and taps together are one contiguous axis.
    const bool at_once = !op().transposed && tap_stride == 1 && first_tap.row_stride == taps;
    const Split pieces{channels.size, kPackedChannels};
    for (int64_t i = 0; i < pieces.count(); ++i) {
      const Matrix piece = first_tap.row_block({channels.begin + pieces[i].begin, pieces[i].size});
      if (at_once) pack({piece.data, piece.rows * taps, piece.columns, 1, piece.column_stride}, packed, kPanelColumns);
      for (int64_t segment = 0; segment < form_.segments; ++segment) {
        SegmentTaps from{.channel_stride = taps * kPanelColumns};
        for (int64_t j = 0; j < form_.segment_taps; ++j) {
          const int64_t tap = segment * form_.segment_taps + j;
          const int64_t weight_tap = phases().weight_tap(phase_of(panel), tap);
          if (weight_tap < 0) continue;
          from.taps[j] = packed + tap * kPanelColumns;
          if (at_once) continue;
          Matrix one_tap = piece;
          one_tap.data = piece.data + weight_tap * tap_stride;
          pack(one_tap, packed + tap * kPanelColumns, from.channel_stride);
        }
        float* corner = to.data + (segment * channels.size + pieces[i].begin) * kPanelColumns;
        transform_segment(form_, from, piece.rows, columns.size, {corner, to.stride});
      }
    }
  }

  // What to fetch while a plane is multiplied: the next plane, or a share of the next weights to transform.
  Matrix upcoming_weights(const Launch& launch, Range panels, int64_t panel, int64_t chunk, int64_t plane) const {
    const bool last_panel = panel + 1 == panels.end();
    const int64_t next_panel = last_panel ? panels.begin : panel + 1;
    const int64_t next_chunk = last_panel ? (chunk + 1) % chunks_.count() : chunk;
    if (shares_weights_) {
      const float* next = plane + 1 < form_.planes()
                              ? shared_weights(launch, panel, chunk).data + (plane + 1) * weight_plane_
                              : shared_weights(launch, next_panel, next_chunk).data;
      return {{next}, form_.segments * chunks_.step, columns_of(panel).size, kPanelColumns};
    }
    Matrix weights =
        matrix(launch, Conv1d::kWeight).row_block(columns_of(next_panel)).column_block(chunks_[next_chunk]);
    const int64_t taps = operand(Conv1d::kWeight).shape[2];
    if (weights.row_stride < weights.column_stride) weights = weights.transposed();
    if (weights.column_stride == taps)
      weights = {weights.data, weights.rows, weights.columns * taps, weights.row_stride};
    const Split shares = Split::evenly(weights.rows, ceil_div(weights.rows, form_.planes()));
    return weights.row_block(shares.after(plane - 1));
  }

  // Where the weights stay in the cache, the multiplications hide the wait for memory instead: in turn for this block's
  // residual, addend and result, and for the next block's x.
  Matrix upcoming_rows(const Launch& launch, int64_t sample, Range tiles, int64_t turn, int64_t turns) const {
    const Range windows{form_.first_window(tiles.begin), tiles.size * form_.tile()};
    std::array<Matrix, 4> wanted;
    int64_t count = 0;
    const auto want = [&](Source data, const Layout& layout, Range rows) {
      const Matrix all{data + sample * layout.strides[0], layout.shape[1], layout.shape[2], layout.strides[1]};
      const int64_t begin = std::clamp<int64_t>(rows.begin, 0, all.rows);
      wanted[count++] = all.row_block({begin, std::min(rows.size, all.rows - begin)});
    };
    const Range positions{windows.begin * phases().count, windows.size * phases().count};
    for (const size_t index : {Conv1d::kResidual, Conv1d::kAddend}) {
      const void* address = launch.operands[index];
      if (address != nullptr && address != launch.operands[Conv1d::kX] && address != launch.result)
        want({address}, operand(index), positions);
    }
    want({launch.result}, result(), positions);
    want(source(launch, Conv1d::kX), operand(Conv1d::kX),
         {windows.begin - phases().pad + form_.rows_read(tiles.size), windows.size});
    const int64_t shares = std::max<int64_t>(turns / count, 1);
    if (turn >= shares * count || wanted[turn / shares].rows == 0) return {{}, 0};
    const Matrix& rows = wanted[turn / shares];
    return rows.row_block(Split{rows.rows, ceil_div(rows.rows, shares)}.after(turn % shares - 1));
  }

  void run(const Launch& launch, int64_t sample, Range tiles, Range panels, float* own) const {
    const Planes windows{own, window_plane_};
    float* sums = windows.data + form_.planes() * window_plane_;
    float* staged = sums + bands_.step * form_.planes() * sum_plane_;
    const Planes own_weights{staged + staged_floats_, weight_plane_};
    const auto sums_of = [&](int64_t panel) { return sums + (panel - panels.begin) * form_.planes() * sum_plane_; };
    const int64_t first_window = form_.first_window(tiles.begin);
    // A short last segment is zero at infinity.
    const int64_t whole_segments = phases().taps / form_.segment_taps;
    for (int64_t chunk = 0; chunk < chunks_.count(); ++chunk) {
      const Range channels = chunks_[chunk];
      stage(launch, sample, first_window, form_.rows_read(tiles.size),
            {group_of(panels.begin) * chunks_.total + channels.begin, channels.size}, staged);
      transform_windows(form_, staged, channels.size, tiles.size, windows, window_pitch_);
      for (int64_t panel = panels.begin; panel < panels.end(); ++panel) {
        const Planes weights = shares_weights_ ? shared_weights(launch, panel, chunk) : own_weights;
        if (!shares_weights_) transform_weights(launch, panel, channels, staged, weights);
        for (int64_t plane = 0; plane < form_.planes(); ++plane) {
          const int64_t depth = (plane + 1 < form_.planes() ? form_.segments : whole_segments) * channels.size;
          const int64_t turn = (chunk * panels.size + panel - panels.begin) * form_.planes() + plane;
          Prefetcher next(
              weights_stay_ ? upcoming_rows(launch, sample, tiles, turn, chunks_.count() * panels.size * form_.planes())
                            : upcoming_weights(launch, panels, panel, chunk, plane));
          multiply({{{windows.data + plane * window_plane_}, tiles.size, depth, window_pitch_},
                    weights.data + plane * weight_plane_,
                    sums_of(panel) + plane * sum_plane_,
                    columns_of(panel).size,
                    chunk > 0},
                   next);
        }
        if (chunk + 1 < chunks_.count()) continue;
        finish_tiles(form_, {sums_of(panel), sum_plane_}, tiles.size,
                     epilogue(launch, sample, first_window, phase_of(panel), columns_of(panel)));
      }
    }
  }

  Split split_channels(int64_t depth) const {
    const int64_t channels =
        std::clamp(depth / form_.segments / kPadFloats * kPadFloats, kPadFloats, Prologue::kMostChannels);
    return Split::evenly(weight_[1], channels, weight_[1] < kPadFloats ? 1 : kPadFloats);
  }
  int64_t weight_plane(const Split& chunks) const { return skewed(form_.segments * chunks.step * kPanelColumns); }

  bool should_share_weights() const {
    const int64_t floats = op().groups * panel_count_ * form_.planes() * form_.segments * weight_[1] * kPanelColumns;
    return floats <= kMostSharedFloats && result().shape[0] * tile_count_ > kTilesWithOwnWeights * tile_factor_;
  }

  // Whole sets of interleaved tiles, and if possible whole blocks of the product's rows.
  Split split_tiles(int64_t most) const {
    const int64_t both = std::lcm(form_.interleaved(), kProductRows);
    const int64_t multiple = both <= most ? both : form_.interleaved();
    return Split::evenly(tile_count_, std::max<int64_t>(most / multiple, 1) * multiple, multiple);
  }

  // The blocks of tiles and bands of panels with which the last thread finishes soonest. Large tasks repeat less: each
  // transforms its own x, and reads or transforms its weights.
  std::pair<Split, Split> split_work() const {
    const int64_t most = (shares_weights_ ? kTilesWithSharedWeights : kTilesWithOwnWeights) * tile_factor_;
    const int64_t weight_cost = (shares_weights_ ? 1 : 8) * tile_factor_;  // In tiles.
    const int64_t threads = thread_count();
    std::pair<Split, Split> best;
    int64_t least_time = std::numeric_limits<int64_t>::max();
    for (const int64_t parts : {1, 2, 4}) {
      const Split blocks = split_tiles(std::min(most, round_up(ceil_div(tile_count_, parts), kProductRows)));
      for (int64_t width = kMostPanelsInBand; width > 0; --width) {
        const Split bands = Split::evenly(panel_count_, width);
        const int64_t waves = ceil_div(result().shape[0] * op().groups * blocks.count() * bands.count(), threads);
        const int64_t time = waves * (bands.step * (blocks.step + weight_cost) + blocks.step / 4);
        if (time < least_time) std::tie(least_time, best) = std::pair(time, std::pair(blocks, bands));
      }
    }
    return best;
  }

  static constexpr int64_t kPackedChannels = 16;

  Shape weight_ = operand(Conv1d::kWeight).shape;
  Conv1dForm form_ = choose_form(phases(), weight_);
  Split columns_{weight_[0] / op().groups, kPanelColumns};
  int64_t panel_count_ = columns_.count() * phases().count;  // In each group.
  int64_t tile_count_ = ceil_div(phases().windows, form_.tile() * form_.interleaved()) * form_.interleaved();
  int64_t tile_factor_ = form_.is_direct() ? kDirectTileFactor : 1;
  bool shares_weights_ = should_share_weights();
  Split chunks_ = split_channels(form_.is_direct() ? kDirectDepth
                                 : shares_weights_ ? kDepthWithSharedWeights
                                                   : kDepthWithOwnWeights);
  std::pair<Split, Split> work_ = split_work();
  Split blocks_ = work_.first;
  Split bands_ = work_.second;
  // A thread takes a run of neighbouring blocks, so that it can fetch ahead.
  Split runs_{blocks_.count(), std::clamp<int64_t>(blocks_.count() / (16 * thread_count()), 1, 8)};
  bool weights_stay_ = shares_weights_ && form_.planes() * form_.segments * phases().count * weight_[0] * weight_[1] <=
                                              kMostFloatsThatStay;
  int64_t tasks_ = result().shape[0] * runs_.count() * op().groups * bands_.count();

  int64_t window_pitch_ = skewed(form_.segments * chunks_.step);
  int64_t window_plane_ = skewed(blocks_.step * window_pitch_);
  int64_t sum_plane_ = skewed(blocks_.step * kPanelColumns);
  int64_t weight_plane_ = weight_plane(chunks_);
  int64_t all_weight_floats_ = op().groups * panel_count_ * chunks_.count() * form_.planes() * weight_plane_;
  // The staged rows, and once they are transformed the packed taps.
  int64_t staged_floats_ =
      std::max(form_.rows_read(blocks_.step) * padded(chunks_.step), kPackedChannels* phases().taps* kPanelColumns);
  Workers workers_{tasks_,
                   form_.planes() * (window_plane_ + bands_.step * sum_plane_ + (shares_weights_ ? 0 : weight_plane_)) +
                       staged_floats_};
};

}  // namespace

std::unique_ptr<Kernel> make_conv1d_product(const Conv1d& op, const KernelSpec& spec) {
  return std::make_unique<ProductKernel>(op, spec);
}

}  // namespace headrace::cpu
