#include "headrace/compile/lifetimes.h"

#include <algorithm>

namespace headrace::compile {

using graph::ValueId;

LifetimeRecorder::LifetimeRecorder(const graph::Graph& graph)
    : graph_(graph),
      lifetimes_{.buffer_of = std::vector(graph.values.size(), -1)},
      owners_(graph.values.size(), Owner::stage) {}

int LifetimeRecorder::allocate(Lifetimes::Buffer buffer) {
  const auto index = static_cast<int>(lifetimes_.buffers.size());
  lifetimes_.buffers.push_back(buffer);
  lifetimes_.events.at(pass_).push_back({.buffer = index});
  return index;
}

void LifetimeRecorder::free(std::span<const ValueId> values) {
  for (const ValueId value : values) {
    const int buffer = lifetimes_.buffer_of[value];
    if (buffer >= 0 && owners_[value] != Owner::caller && owners_[value] != Owner::next_value)
      lifetimes_.events.at(pass_).push_back({.buffer = buffer, .frees = true});
  }
}

void LifetimeRecorder::begin_pass(std::span<const ValueId> received) {
  for (const ValueId value : received) {
    lifetimes_.buffer_of[value] = allocate(
        {.bytes = graph_.type(value).extent_bytes(), .home = Home::unplanned, .is_received = true});
  }
}

// A buffer that was received may be its sender's too, and so comes last.
bool LifetimeRecorder::take_over(const Step& step, ValueId value, std::vector<ValueId>& donors) {
  const auto rank = [&](ValueId donor) {
    const int buffer = lifetimes_.buffer_of[donor];
    if (buffer < 0 || owners_[donor] != Owner::stage || !step.reads_last(donor)) return 2;
    return lifetimes_.buffers[buffer].is_received ? 1 : 0;
  };
  const auto best = std::ranges::min_element(donors, {}, rank);
  if (best == donors.end() || rank(*best) == 2) return false;
  lifetimes_.buffer_of[value] = lifetimes_.buffer_of[*best];
  owners_[*best] = Owner::next_value;
  std::iter_swap(best, donors.begin());
  return true;
}

void LifetimeRecorder::run(Step& step) {
  for (size_t i = 0; i < step.writes.size(); ++i) {
    const ValueId value = step.writes[i];
    Step::Destination& destination = step.destinations[i];
    if (graph_.values[value].is_weight_cast || take_over(step, value, destination.donors)) continue;
    lifetimes_.buffer_of[value] =
        allocate({.bytes = graph_.type(value).extent_bytes(), .home = destination.home});
  }
  if (step.workspace_bytes > 0) {
    const bool is_planned = step.workspace_of != nullptr;
    const int workspace = allocate(
        {.bytes = step.workspace_bytes, .home = is_planned ? Home::planned : Home::unplanned});
    if (is_planned) step.workspace_buffer = workspace;
    lifetimes_.events.at(pass_).push_back({.buffer = workspace, .frees = true});
  }
  free(step.frees);
}

void LifetimeRecorder::end_pass(std::span<const ValueId> sent, std::span<const ValueId> results,
                                std::span<const ValueId> frees) {
  for (const auto& [values, owner] :
       {std::pair(sent, Owner::also_receiver), std::pair(results, Owner::caller)}) {
    for (const ValueId value : values) {
      const int buffer = lifetimes_.buffer_of[value];
      owners_[value] = std::max(owners_[value], owner);
      if (buffer >= 0) lifetimes_.buffers[buffer].home = Home::unplanned;
    }
  }
  free(frees);
  ++pass_;
}

}  // namespace headrace::compile
