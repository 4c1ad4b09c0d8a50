#include "support/large_test.h"

#include <set>

#include "core/error.h"
#include "support/workspace.h"

namespace headrace::testing {
namespace {

constexpr int64_t kBoundary = int64_t{1} << 31;
constexpr int64_t kSparePeriods = 5;
constexpr int64_t kEvenSamples = 13;
constexpr int64_t kUploadBytes = 4 << 20;

std::vector<std::byte> encoded(const Operand& operand) {
  const Layout& layout = operand.layout;
  std::vector<std::byte> bytes(layout.span_bytes());
  const std::vector<int64_t> offsets = element_offsets(layout.shape, layout.strides);
  for (size_t i = 0; i < offsets.size(); ++i) {
    encode(layout.dtype, operand.tensor.values[i], &bytes[offsets[i] * size_bytes(layout.dtype)]);
  }
  return bytes;
}

void upload_repeated(Backend& backend, const std::vector<std::byte>& period, int64_t periods, std::byte* to) {
  std::vector<std::byte> block;
  while (std::ssize(block) < kUploadBytes) block.insert(block.end(), period.begin(), period.end());
  const int64_t total_bytes = std::ssize(period) * periods;
  for (int64_t done = 0; done < total_bytes; done += std::ssize(block)) {
    backend.upload({}, std::span(block).first(std::min(std::ssize(block), total_bytes - done)), to + done);
  }
}

std::set<int64_t> sampled_periods(int64_t periods, int64_t elements_in_period) {
  std::set<int64_t> samples{1, periods - 2, periods - 1};
  for (int64_t i = 0; i < kEvenSamples; ++i) samples.insert(periods * i / kEvenSamples);
  // Where a signed count of bytes, and then of elements, would wrap.
  for (const int64_t element : {kBoundary / 2, kBoundary}) {
    samples.insert({element / elements_in_period, element / elements_in_period + 1});
  }
  return samples;
}

// The three periods of the result, each flat.
std::array<HostTensor, 3> expected_periods(const Op& op, Operands operands, size_t axis, const HostTensor& period) {
  HostTensor tripled{period.type};
  tripled.type.shape[axis] *= 3;
  for (int i = 0; i < 3; ++i) tripled.values.insert(tripled.values.end(), period.values.begin(), period.values.end());
  operands[0] = tripled;
  const HostTensor whole = expected_result(op, operands);
  const int64_t length = whole.type.elements() / 3;
  std::array<HostTensor, 3> periods;
  for (int64_t i = 0; i < 3; ++i) {
    const auto first = whole.values.begin() + i * length;
    periods[i] = {{whole.type.dtype, {length}}, {first, first + length}};
  }
  return periods;
}

HostTensor download(Backend& backend, const TensorType& type, const std::byte* from) {
  std::vector<std::byte> bytes(type.bytes());
  backend.download({}, from, bytes);
  HostTensor tensor{type, std::vector<double>(type.elements())};
  for (size_t i = 0; i < tensor.values.size(); ++i)
    tensor.values[i] = decode(type.dtype, &bytes[i * size_bytes(type.dtype)]);
  return tensor;
}

// A kernel on the whole tensor, and where its buffers lie in one arena.
struct LargeRun {
  std::unique_ptr<Kernel> kernel;
  std::vector<int64_t> operand_offsets;
  int64_t result_offset = 0, scratch_offset = 0, total_bytes = 0;

  LargeRun(Backend& backend, const Op& op, const std::vector<std::optional<Layout>>& layouts) {
    std::vector<TensorType> types(layouts.size());
    std::vector<const TensorType*> present;
    for (size_t i = 0; i < layouts.size(); ++i) {
      const std::optional<Layout>& layout = layouts[i];
      if (layout) types[i] = layout->type();
      present.push_back(layout ? &types[i] : nullptr);
      operand_offsets.push_back(reserve(layout ? layout->span_bytes() : 0));
    }
    const Layout result = Layout::row_major(infer_type(op, present));
    kernel = backend.prepare({op, layouts, result});
    result_offset = may_overwrite(op, 0) && layouts[0] == result ? 0 : reserve(result.span_bytes());
    scratch_offset = reserve(kernel->scratch_bytes());
  }

  int64_t reserve(int64_t bytes) {
    return std::exchange(total_bytes, total_bytes + round_up(bytes, kBufferAlignmentBytes));
  }
};

}  // namespace

void LargeTest::check_periodic(const std::function<Op(int64_t)>& op_for, const Operands& operands, size_t axis,
                               std::optional<double> tolerance) const {
  const std::optional<Operand>& x = operands[0];
  if (!x) FAIL() << "Operand 0 is the one that repeats.";
  const std::array<HostTensor, 3> expected = expected_periods(op_for(3), operands, axis, x->tensor);
  const TensorType& result_period = expected[0].type;
  const int64_t longest = std::max(x->layout.elements(), result_period.elements());
  ASSERT_NE(kBoundary % x->layout.elements(), 0) << "An index that wraps would find the same values.";
  const int64_t periods = kBoundary / longest + kSparePeriods;

  std::vector<std::optional<Layout>> layouts;
  for (const std::optional<Operand>& operand : operands) {
    layouts.push_back(operand ? std::optional(operand->layout) : std::nullopt);
  }
  Layout whole = x->layout;
  whole.shape[axis] *= periods;
  for (size_t outer = 0; outer < axis; ++outer) whole.strides[outer] = whole.elements();
  layouts[0] = whole;
  const LargeRun run(backend(), op_for(periods), layouts);

  const std::unique_ptr<Arena> arena = backend().make_arena();
  try {
    arena->resize(run.total_bytes);
  } catch (const OutOfMemoryError& error) {
    GTEST_SKIP() << error.what();
  }

  const std::set<int64_t> samples = sampled_periods(periods, longest);
  std::byte* const result = arena->base() + run.result_offset;
  const std::vector<std::byte> poison(result_period.bytes(), kPoison);
  for (const int64_t sample : samples) backend().upload({}, poison, result + sample * result_period.bytes());
  std::vector<const void*> addresses(operands.size());
  for (size_t i = 0; i < operands.size(); ++i) {
    const std::optional<Operand>& operand = operands[i];
    if (!operand) continue;
    std::byte* const address = arena->base() + run.operand_offsets[i];
    upload_repeated(backend(), encoded(*operand), i == 0 ? periods : 1, address);
    addresses[i] = address;
  }
  backend().submit({}, [&] { run.kernel->launch({{}, addresses, result, arena->base() + run.scratch_offset}); });
  backend().synchronize({});

  for (const int64_t sample : samples) {
    const HostTensor& wanted = expected[sample == periods - 1 ? 2 : std::min<int64_t>(sample, 1)];
    const HostTensor actual = download(backend(), result_period, result + sample * result_period.bytes());
    ASSERT_TRUE(is_close(actual, wanted, tolerance.value_or(usual_tolerance(result_period.dtype))))
        << run.kernel->name() << ", period " << sample << " of " << periods;
  }
}

void LargeTest::check_periodic(const Op& op, const Operands& operands, size_t axis,
                               std::optional<double> tolerance) const {
  check_periodic([&](int64_t /*periods*/) { return op; }, operands, axis, tolerance);
}

}  // namespace headrace::testing
