#include "headrace/plan/memory_plan.h"

#include <algorithm>
#include <limits>
#include <map>
#include <numeric>
#include <ranges>
#include <set>
#include <utility>

#include "headrace/base/free_ranges.h"
#include "headrace/schedule/simulate.h"

namespace headrace::plan {
namespace {

using compile::Home;
using compile::Lifetimes;

struct Tally {
  int64_t bytes = 0;
  int64_t most = 0;

  void add(int64_t more) { most = std::max(most, bytes += more); }
};

// Goes through the rank's actions as the step will.
class Placer {
 public:
  Placer(std::span<const MicrobatchStages> microbatches, const StartTimes& times)
      : microbatches_(microbatches), times_(times) {
    for (const MicrobatchStages& each : microbatches)
      memory_.offsets.emplace_back(each.programs.size());
  }

  void run(const Action& action) {
    for (const double now = times_.of(action); !waiting_.empty() && waiting_.begin()->first <= now;)
      unplanned_.add(-waiting_.extract(waiting_.begin()).mapped());
    const bool recomputes = microbatches_[action.microbatch].recomputes;
    const Lifetimes& lifetimes =
        microbatches_[action.microbatch].programs[action.stage]->lifetimes();
    std::vector<int64_t>& all = memory_.offsets[action.microbatch][action.stage];
    const size_t count = lifetimes.buffers.size();
    all.resize(recomputes ? 2 * count : count, compile::Arena::kAnywhere);
    const std::span<int64_t> offsets = std::span(all).first(count);
    const auto replay = [&](size_t pass) {
      for (const Lifetimes::Event& event : lifetimes.events.at(pass)) {
        const Lifetimes::Buffer& buffer = lifetimes.buffers[event.buffer];
        const bool is_held = recomputes && pass == compile::kForward && buffer.is_received;
        if (event.frees || !is_held) apply(buffer, event.frees, offsets[event.buffer]);
      }
    };
    if (action.pass == Pass::forward) {
      recomputes ? keep_only_inputs(lifetimes, std::span(all).last(count))
                 : replay(compile::kForward);
      send(action, compile::kForward);
      return;
    }
    if (action.pass != Pass::weight_gradient && recomputes) replay(compile::kForward);
    if (action.pass != Pass::weight_gradient) {
      replay(compile::kInputGradient);
      send(action, compile::kInputGradient);
    }
    if (action.pass != Pass::input_gradient) replay(compile::kWeightGradient);
  }

  RankMemory finish() && {
    memory_.unplanned_bytes = unplanned_.most;
    memory_.use.activations = memory_.planned_bytes + unplanned_.most;
    return std::move(memory_);
  }

 private:
  // A message is its sender's until the action that reads it starts.
  void send(const Action& action, size_t pass) {
    const MicrobatchStages& microbatch = microbatches_[action.microbatch];
    for (const compile::Edge& edge : microbatch.programs[action.stage]->section(pass).sends) {
      int64_t bytes = 0;
      for (const graph::ValueId value : edge.values)
        bytes += compile::Arena::room_for(microbatch.capture->graph.type(value).extent_bytes());
      unplanned_.add(bytes);
      waiting_.emplace(times_.of({edge.stage, action.pass, action.microbatch}), bytes);
    }
  }

  void keep_only_inputs(const Lifetimes& lifetimes, std::span<int64_t> offsets) {
    std::vector<bool> is_live(offsets.size());
    for (const Lifetimes::Event& event : lifetimes.events[compile::kForward]) {
      const Lifetimes::Buffer& buffer = lifetimes.buffers[event.buffer];
      is_live[event.buffer] = !event.frees && !buffer.is_received;
      if (!event.frees || !buffer.is_received) apply(buffer, event.frees, offsets[event.buffer]);
    }
    for (size_t i = 0; i < is_live.size(); ++i) {
      if (is_live[i]) apply(lifetimes.buffers[i], /*frees=*/true, offsets[i]);
    }
  }

  void apply(const Lifetimes::Buffer& buffer, bool frees, int64_t& offset) {
    const int64_t room = compile::Arena::room_for(buffer.bytes);
    if (buffer.home != Home::planned) {
      unplanned_.add(frees ? -room : room);
    } else if (frees) {
      free_.give_back({.begin = offset, .end = offset + room});
    } else {
      offset = free_.best_fit(room).value().begin;
      free_.take({.begin = offset, .end = offset + room});
      memory_.planned_bytes = std::max(memory_.planned_bytes, offset + room);
    }
  }

  std::span<const MicrobatchStages> microbatches_;
  const StartTimes& times_;
  std::multimap<double, int64_t> waiting_;  // messages' bytes, by when they are read
  RankMemory memory_;
  FreeRanges free_{std::numeric_limits<int64_t>::max()};
  Tally unplanned_;
};

// What a rank holds all through a step, but for shards that it gathers. Its stages and
// micro-batches may share some of it.
class LastingBytes {
 public:
  void add(const MicrobatchStages& microbatch, size_t index, const compile::Section& section,
           bool has_backward, bool is_new) {
    const graph::Capture& capture = *microbatch.capture;
    const auto key_of = [&](const graph::Source& source) {
      const bool is_shared = compile::outlives_call(source);
      return Key(source.kind, source.index, is_shared ? 0 : index);
    };
    for (const size_t read : section.sources) {
      const graph::Source& source = capture.sources[read];
      if (source.is_gathered || (!is_new && compile::outlives_call(source))) continue;
      (compile::outlives_call(source) ? weights_ : batch_)[key_of(source)] =
          capture.graph.type(source.value).extent_bytes();
    }
    for (const graph::Term& term : has_backward ? section.terms : std::span<const graph::Term>()) {
      const graph::Source& source = capture.sources[term.source];
      if (source.is_gathered || (!is_new && compile::outlives_call(source))) continue;
      const graph::TensorType& type = capture.graph.type(source.value);
      gradients_[key_of(source)] = gradient_bytes(type);
      if (source.kind == graph::Source::Kind::state) trained_[key_of(source)] = type.extent_bytes();
    }
    if (is_new) add_casts(capture, section);
  }

  void add_casts(const graph::Capture& capture, const compile::Section& section) {
    for (const graph::NodeId id : section.nodes) {
      const graph::Node& node = capture.graph.nodes[id];
      if (node.results.empty() || node.results[0] == graph::kBlank ||
          !capture.graph.values[node.results[0]].is_weight_cast)
        continue;
      const graph::Ref& weight = *node.operand(0);
      if (capture.source_of(weight.value).is_gathered) continue;
      casts_[Key(graph::Source::Kind::state, capture.source_of(weight.value).index,
                 weight.type.offset)] = capture.graph.type(node.results[0]).extent_bytes();
    }
  }

  [[nodiscard]] int64_t in_arena() const { return total(casts_); }
  void add_to(MemoryUse& use) const {
    use.weights += total(weights_) + total(casts_);
    use.gradients += total(gradients_);
    use.optimizer += 2 * total(trained_);
    use.activations += total(batch_);
  }

 private:
  using Key = std::tuple<graph::Source::Kind, size_t, size_t>;

  static int64_t total(const std::map<Key, int64_t>& bytes) {
    const auto values = std::views::values(bytes);
    return std::reduce(values.begin(), values.end());
  }

  std::map<Key, int64_t> weights_;
  std::map<Key, int64_t> batch_;
  std::map<Key, int64_t> trained_;
  std::map<Key, int64_t> gradients_;
  std::map<Key, int64_t> casts_;
};

}  // namespace

int64_t gradient_bytes(const graph::TensorType& tensor) {
  const graph::TensorType sum = compile::accumulator_type(tensor);
  return sum.extent_bytes() + (sum.dtype == tensor.dtype ? 0 : tensor.extent_bytes());
}

StartTimes::StartTimes(const Schedule& schedule)
    : schedule_(schedule),
      starts_(3 * static_cast<size_t>(schedule.stages()) * schedule.microbatches()) {
  const schedule::Timeline timeline =
      schedule::simulate(schedule, schedule::even_costs(schedule.ranks(), schedule.stages()));
  for (int rank = 0; rank < schedule.ranks(); ++rank) {
    auto interval = timeline.ranks[rank].intervals.begin();
    for (const Action& action : schedule.actions(rank))
      starts_[index_of(action)] = interval++->start;
  }
}

size_t StartTimes::index_of(const Action& action) const {
  size_t pass = action.pass == Pass::forward ? compile::kForward : compile::kInputGradient;
  if (action.pass == Pass::weight_gradient) pass = compile::kWeightGradient;
  return (3 *
          ((static_cast<size_t>(action.stage) * schedule_.microbatches()) + action.microbatch)) +
         pass;
}

RankMemory plan_memory(const StartTimes& times, int rank,
                       std::span<const MicrobatchStages> microbatches, bool has_backward) {
  Placer placer(microbatches, times);
  LastingBytes lasting;
  std::set<const compile::Program*> seen;
  for (const Action& action : times.schedule().actions(rank)) {
    if (action.microbatch >= std::ssize(microbatches)) continue;
    if (has_backward || action.pass == Pass::forward) placer.run(action);
    if (action.pass != Pass::forward) continue;
    const MicrobatchStages& microbatch = microbatches[action.microbatch];
    const compile::Program* program = microbatch.programs[action.stage];
    const bool is_new = seen.insert(program).second;
    for (size_t pass = 0; pass < (has_backward ? 3 : 1); ++pass)
      lasting.add(microbatch, action.microbatch, program->section(pass), has_backward, is_new);
  }
  RankMemory memory = std::move(placer).finish();
  memory.unplanned_bytes += lasting.in_arena();
  lasting.add_to(memory.use);
  return memory;
}

}  // namespace headrace::plan
