// What choosing stages needs to know of a graph's ops, learnt by trying their split rules.
#pragma once

#include "split/lines.h"
#include "split/split.h"

namespace headrace::split {

// An op that computes, as opposed to a view or an input. Tasks are named by their position in the order of execution.
struct Task {
  struct Source {
    size_t task = 0;
    double halo = 0;  // The share of it that a strip reads beyond its own.
  };

  Value value = kNoValue;
  std::vector<Source> sources;
  size_t last_reader = 0;  // Past the last task, for an output.
  int64_t bytes = 0;
  double cost = 0;  // Its time, as the bytes that the device could move meanwhile.
  // What holding it whole takes of the device's memory, and of time.
  int64_t stored_bytes = 0;
  double storing_cost = 0;
  int64_t scratch_bytes = 0;  // Of its kernel, unsplit.
  // What it takes to run unsplit, that included, beyond what is stored already.
  int64_t unsplit_bytes = 0;
  bool is_output = false;
  bool needs_statistics = false;
  // Some reader's strips each need most of it, as queries need their keys, so it is never computed on demand.
  bool pinned = false;

  // Whether it is stored whole, in a stage that ends before task `end`.
  bool is_held(size_t end) const { return pinned || last_reader >= end; }
};

struct Survey {
  std::vector<Lines> lines;  // For each value.
  std::vector<Task> tasks;

  // `whole` is the plan of the graph as it is, which tells what its kernels need.
  Survey(const Graph& graph, const Plan& whole, Stored stored);
};

}  // namespace headrace::split
