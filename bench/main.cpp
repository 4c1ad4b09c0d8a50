// Times single kernels at the sizes that the models give them.
#include <fmt/format.h>

#include <cstdio>

#include "backends/registry.h"
#include "core/error.h"
#include "measure.h"

namespace headrace::bench {
namespace {

constexpr std::string_view kUsage =
    "Usage: headrace_kernel_bench DEVICE [FILTER [DTYPE]]\n"
    "  DEVICE  cpu, cuda or cuda:N\n"
    "  FILTER  runs the cases whose names contain it, such as attention/sdxl\n"
    "  DTYPE   float16, bfloat16 or float32; by default float32 on the CPU and float16 elsewhere\n";

DType parse_dtype(std::string_view name) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16, DType::kFloat32}) {
    if (name == name_of(dtype)) return dtype;
  }
  throw Error(fmt::format("There is no compute type \"{}\". Use float16, bfloat16 or float32.", name));
}

void run(const std::string& device_name, std::string_view filter, DType dtype) {
  std::vector<Case> cases = all_cases(dtype);
  std::erase_if(cases, [&](const Case& one) { return one.name.find(filter) == std::string::npos; });
  if (cases.empty())
    throw Error(fmt::format("No case's name contains \"{}\". Leave the filter out to run all.", filter));

  const std::shared_ptr<Device> device = open_device(device_name);
  fmt::print("{}, {}\n", device->backend().description(), name_of(dtype));
  fmt::print("{:<52} {:>12} {:>9} {:>7}  kernel\n", "case", "microseconds", "TFLOP/s", "GB/s");
  for (const Case& one : cases) {
    const Measurement result = measure(device, one);
    fmt::print("{:<52} {:>12.1f} {:>9.2f} {:>7.0f}  {}\n", one.name, result.seconds * 1e6,
               one.flops / result.seconds / 1e12, static_cast<double>(result.bytes) / result.seconds / 1e9,
               result.kernels);
    std::fflush(stdout);
  }
}

}  // namespace
}  // namespace headrace::bench

int main(int count, char** values) {
  try {
    const std::vector<std::string> arguments(values + 1, values + count);
    if (arguments.empty() || arguments.size() > 3 || arguments[0].starts_with('-')) {
      fmt::print(stderr, "{}", headrace::bench::kUsage);
      return 2;
    }
    const std::string usual_dtype = arguments[0] == "cpu" ? "float32" : "float16";
    headrace::bench::run(arguments[0], arguments.size() > 1 ? arguments[1] : "",
                         headrace::bench::parse_dtype(arguments.size() > 2 ? arguments[2] : usual_dtype));
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
