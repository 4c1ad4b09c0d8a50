#include "runtime/fitting.h"

#include <algorithm>
#include <set>

#include "plan/step_times.h"
#include "runtime/bounded_pager.h"
#include "runtime/residency.h"

namespace headrace {
namespace {

// Weights that leave less than a quarter of the room are streamed, which costs less than strips that thin.
constexpr int64_t kRoomPerLeastArenaByte = 4;
// Weights that give way cross the link twice, and remapping their pages takes nearly as long as a third crossing.
constexpr int64_t kLinkBytesPerEvictedByte = 3;
// A decoder's peak is two large values. A little over half of it still holds one, beside strips of the other, and adds
// a sixth to the time. With less, values are computed several times over, which costs more than moving weights does.
constexpr double kLeastCheapShareOfArena = 9.0 / 16;
// About what a search for a split costs.
constexpr double kSearchSecondsPerStep = 100e-6;

class Fitter {
 public:
  Fitter(const std::shared_ptr<Tenant>& tenant, const Graph& graph, std::span<const void* const> inputs)
      : tenant_(tenant), budget_(*tenant->budget), graph_(graph), inputs_(inputs) {
    const Pager* pager = budget_.device()->pager();
    std::set<std::shared_ptr<Block>> blocks;
    for (Value value = 0; value < graph.size(); ++value) {
      const auto* input = graph[value].as<Input>();
      if (input == nullptr) continue;
      if (!input->stable) {
        argument_bytes_ += input->layout.span_bytes();
      } else if (const auto block = budget_.find(inputs[input->index]); block && blocks.insert(block).second) {
        block_bytes_ += pager->moves_pages() || block->place == Place::kHost ? block->bytes : 0;
      }
    }
    for (const Output& output : graph.outputs()) argument_bytes_ += graph.type(output.value).bytes();
    room_bytes_ = within_one_buffer(pager, budget_.room_bytes(argument_bytes_));
  }

  std::unique_ptr<Executable> fit() && {
    choose();
    best_.executable->keep_within(std::move(best_.residency));
    return std::move(best_.executable);
  }

  void require_fit() && {
    choose();
    budget_.require_room(*tenant_, best_.residency->needs(inputs_), room_bytes_);
  }

 private:
  struct Candidate {
    std::unique_ptr<Executable> executable;
    std::unique_ptr<Residency> residency;
  };

  // Sets `best_`, or refuses.
  void choose() {
    const Pager* pager = budget_.device()->pager();
    int64_t arena_limit_bytes = room_bytes_ - block_bytes_;
    Candidate split;
    if (block_bytes_ == 0 || (arena_limit_bytes >= room_bytes_ / kRoomPerLeastArenaByte && pager->moves_pages())) {
      split = make(arena_limit_bytes, OnHost::kNothing);
      if (split.executable->arena_bytes() <= arena_limit_bytes && offer(split, OnHost::kWeights)) {
        if (tenant_->runs_between_others) spare_others();
        return;
      }
    } else {
      arena_limit_bytes = room_bytes_ / 2;
    }
    if (pager == nullptr) budget_.refuse(split.executable->arena_bytes(), argument_bytes_);

    // Each strip reads the same weights again, so a split can hold more in weights than it saves in working memory.
    Candidate whole = make(std::nullopt, OnHost::kWeights);
    if (!split.executable && whole.executable->arena_bytes() > arena_limit_bytes) {
      split = make(arena_limit_bytes, OnHost::kWeights);
    }
    if (split.executable && split.executable->split_ops() == 0) split = {};
    for (const OnHost on_host : {OnHost::kWeights, OnHost::kActivationsToo}) {
      const bool whole_fits = offer(whole, on_host);
      if ((split.executable && offer(split, on_host)) || whole_fits) return;
    }

    // Some step's own operands are too large. The last attempt does not depend on the room, so that a budget that a
    // refusal names is sure to do.
    for (const int64_t limit_bytes : {room_bytes_ / 2, int64_t{0}}) {
      split = make(limit_bytes, OnHost::kActivationsToo);
      if (offer(split, OnHost::kActivationsToo)) return;
    }
    budget_.refuse(least_bytes_, argument_bytes_);
  }

  // Splits further if that is quicker than moving other models' weights out and back.
  void spare_others() {
    const int64_t spare_bytes = std::max<int64_t>(0, room_bytes_ - block_bytes_ - budget_.others_bytes(*tenant_));
    const auto moving_seconds = [&](const Executable& executable) {
      return estimate_link_seconds(kLinkBytesPerEvictedByte *
                                   std::max<int64_t>(0, executable.arena_bytes() - spare_bytes));
    };
    const auto seconds = [&](const Executable& executable) {
      return estimate_start_times(executable.plan()).back() + moving_seconds(executable);
    };
    const Executable& first = *best_.executable;
    if (moving_seconds(first) < kSearchSecondsPerStep * static_cast<double>(first.plan().steps.size())) return;
    const int64_t limit_bytes =
        std::max(spare_bytes, static_cast<int64_t>(kLeastCheapShareOfArena * static_cast<double>(first.arena_bytes())));
    Candidate thinner = make(limit_bytes, OnHost::kNothing);
    if (thinner.executable->arena_bytes() > limit_bytes || seconds(*thinner.executable) >= seconds(first)) return;
    best_ = {};
    offer(thinner, OnHost::kWeights);  // It fits, as the larger one did.
  }

  Candidate make(std::optional<int64_t> arena_limit_bytes, OnHost on_host) const {
    return {std::make_unique<Executable>(budget_.device(), graph_, arena_limit_bytes, on_host)};
  }

  // True if it fits. The quickest that does is taken.
  bool offer(Candidate& candidate, OnHost on_host) {
    candidate.residency = std::make_unique<Residency>(tenant_, candidate.executable->plan(), on_host);
    const StreamedPlan& streamed = candidate.residency->plan_for(inputs_, room_bytes_);
    if (candidate.executable->split_ops() == 0 || on_host == OnHost::kActivationsToo) {
      least_bytes_ = std::min(least_bytes_, streamed.device_bytes);
    }
    if (streamed.device_bytes > room_bytes_) return false;
    const double seconds = estimate_seconds(streamed.plan, estimate_start_times(streamed.plan));
    if (!best_.executable || seconds < best_seconds_) {
      best_ = std::move(candidate);
      best_seconds_ = seconds;
    }
    return true;
  }

  const std::shared_ptr<Tenant>& tenant_;
  const Budget& budget_;
  const Graph& graph_;
  std::span<const void* const> inputs_;
  int64_t argument_bytes_ = 0;  // The inputs that are not weights, and the results.
  int64_t block_bytes_ = 0;
  int64_t room_bytes_ = 0;
  int64_t least_bytes_ = Budget::kNoLimit;
  Candidate best_;
  double best_seconds_ = 0;
};

}  // namespace

std::unique_ptr<Executable> fit_to_budget(const std::shared_ptr<Tenant>& tenant, const Graph& graph,
                                          std::span<const void* const> inputs) {
  return Fitter(tenant, graph, inputs).fit();
}

void require_fit(const std::shared_ptr<Tenant>& tenant, const Graph& graph, std::span<const void* const> inputs) {
  Fitter(tenant, graph, inputs).require_fit();
}

}  // namespace headrace
