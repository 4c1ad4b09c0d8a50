// The spilling allocator's controls, and the search for a moment at which pages in use can move.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <algorithm>
#include <atomic>
#include <string_view>

#include "bindings.h"
#include "spill/process.h"
#include "spill/torch_callbacks.h"

namespace headrace {
namespace {

using spill::Allocator;

// Where the standard library's threads sleep: the end of a file's path, and a function in it.
constexpr std::pair<std::string_view, std::string_view> kWaitingPlaces[] = {
    {"/threading.py", "wait"},   {"/threading.py", "join"},         {"/threading.py", "_wait_for_tstate_lock"},
    {"/selectors.py", "select"}, {"/futures/thread.py", "_worker"},
};

bool is_waiting(nb::handle frame) {
  const nb::object code = frame.attr("f_code");
  const nb::bytes path = nb::steal<nb::bytes>(PyUnicode_EncodeFSDefault(code.attr("co_filename").ptr()));
  const std::string function = nb::cast<std::string>(code.attr("co_name"));
  return std::ranges::any_of(kWaitingPlaces, [&](const auto& place) {
    return function == place.second && std::string_view(path.c_str()).ends_with(place.first);
  });
}

// A moving page is unmapped for a moment, and a kernel launched then would fault. A waiting Python thread cannot launch
// one while we hold the interpreter's lock, so no Python code may run between this check and the move. Backward passes
// and process groups have threads that need no such lock.
bool is_only_launcher() {
  const nb::object torch = nb::module_::import_("torch"), distributed = torch.attr("distributed");
  if (nb::cast<int>(torch.attr("_C").attr("_current_graph_task_id")()) != -1) return false;
  if (nb::hasattr(distributed, "is_initialized") && nb::cast<bool>(distributed.attr("is_initialized")())) return false;
  for (const auto [thread, frame] : nb::cast<nb::dict>(nb::module_::import_("sys").attr("_current_frames")())) {
    if (nb::cast<unsigned long>(thread) != PyThread_get_thread_ident() && !is_waiting(frame)) return false;
  }
  return true;
}

void rebalance() {
  if (!is_only_launcher()) return;
  for (Allocator* allocator : spill::allocators_in_use()) allocator->rebalance();
}

// The main thread makes the call between two bytecodes, and an error is raised there.
void schedule_rebalance() {
  static std::atomic_flag is_scheduled;
  const auto run = [](void*) {
    is_scheduled.clear();
    try {
      if (Py_IsInitialized() != 0) rebalance();
      return 0;
    } catch (nb::python_error& error) {
      error.restore();
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return -1;
  };
  if (Py_IsInitialized() == 0 || is_scheduled.test_and_set()) return;
  if (Py_AddPendingCall(run, nullptr) != 0) is_scheduled.clear();
}

nb::dict to_dict(const spill::Gauge& gauge) {
  nb::dict result;
  result["current"] = gauge.current;
  result["peak"] = gauge.peak;
  result["allocated"] = gauge.allocated;
  result["freed"] = gauge.freed;
  return result;
}

nb::dict to_dict(const spill::Gauges& gauges) {
  nb::dict result;
  result["all"] = to_dict(gauges.all);
  result["small_pool"] = to_dict(gauges.small);
  result["large_pool"] = to_dict(gauges.large);
  return result;
}

nb::dict memory_stats(int device_index) {
  Allocator* const allocator = spill::find_allocator(device_index);
  const spill::Statistics statistics = allocator != nullptr ? allocator->statistics() : spill::Statistics{};
  nb::dict result;
  result["allocation"] = to_dict(statistics.blocks);
  result["allocated_bytes"] = to_dict(statistics.block_bytes);
  result["requested_bytes"] = to_dict(statistics.requested_bytes);
  result["active"] = to_dict(statistics.active_blocks);
  result["active_bytes"] = to_dict(statistics.active_bytes);
  result["segment"] = to_dict(statistics.pages);
  result["reserved_bytes"] = to_dict(statistics.reserved_bytes);
  result["spilled_bytes"] = to_dict(statistics.spilled_bytes);
  result["moved_back_bytes"] = statistics.moved_back_bytes;
  result["num_ooms"] = statistics.refusals;
  result["num_sync_all_streams"] = statistics.synchronizations;
  result["num_device_alloc"] = statistics.pages_created;
  result["num_device_free"] = statistics.pages_destroyed;
  // These describe the segments of PyTorch's own allocator, which have no counterpart here.
  for (const char* name : {"inactive_split", "inactive_split_bytes"}) result[name] = to_dict(spill::Gauges{});
  for (const char* name : {"oversize_allocations", "oversize_segments"}) result[name] = to_dict(spill::Gauge{});
  result["num_alloc_retries"] = 0;
  result["max_split_size"] = -1;
  return result;
}

template <void (Allocator::*kMethod)()>
void call_if_in_use(int device_index) {
  if (Allocator* const allocator = spill::find_allocator(device_index)) (allocator->*kMethod)();
}

}  // namespace

void bind_spill(nb::module_& module) {
  spill::set_move_due_listener(schedule_rebalance);
  module.def("spill_callbacks", spill::torch_callbacks);
  module.def("spill_support_cudnn_benchmark", spill::support_cudnn_benchmark);
  module.def(
      "spill_set_host_limit", [](std::optional<int64_t> bytes) { spill::host_budget().set_limit(bytes); },
      nb::arg("bytes").none());
  module.def("spill_host_limit", [] { return spill::host_budget().limit_bytes(); });
  module.def("spill_host_bytes", [] { return spill::host_budget().held_bytes(); });
  module.def("spill_memory_stats", memory_stats);
  module.def("spill_reset_peaks", call_if_in_use<&Allocator::reset_peaks>);
  module.def("spill_reset_totals", call_if_in_use<&Allocator::reset_totals>);
  module.def("spill_memory_fraction", [](int index) { return spill::allocator_of(index).memory_fraction(); });
  module.def("spill_open_driver", [](int index) { spill::allocator_of(index); });
  module.def("spill_rebalance", rebalance);
  module.def("spill_move_out", [](int device_index, int64_t free_bytes) {
    Allocator* const allocator = spill::find_allocator(device_index);
    if (allocator == nullptr) return;
    is_only_launcher() ? allocator->move_out(free_bytes) : allocator->empty_cache();
  });
}

}  // namespace headrace
