#include "headrace/pipeline/compiled/dry_traces.h"

#include <c10/util/ScopeExit.h>

#include <utility>

#include "headrace/base/progress.h"
#include "headrace/comm/world.h"
#include "headrace/compile/passes.h"
#include "headrace/graph/dry_run.h"
#include "headrace/graph/side_effects.h"
#include "headrace/pipeline/compiled/stages.h"
#include "headrace/pipeline/microbatch.h"
#include "headrace/shard/auto_sharding.h"
#include "headrace/shard/local_shard.h"

namespace headrace::pipeline {
namespace {

// While the result lives, the state is as `shard_module` would leave it on the first rank, with the
// parameters' shards on the meta device.
std::deque<graph::Swap> show_as_shards(const graph::Subject& subject, int shards,
                                       const std::map<std::string, Placement>& placements,
                                       c10::Device device) {
  std::deque<graph::Swap> swaps;
  if (shards == 1) return swaps;
  const auto grid = shard::Grid::of(Mesh({shards}, {"tp"}, comm::absent_group(shards)));
  const c10::NoGradGuard no_grad;
  for (size_t i = 0; i < subject.state.size(); ++i) {
    const auto& [name, tensor] = subject.state[i];
    if (!dispatch::is_plain(tensor) || !tensor.is_leaf()) continue;
    const auto found = placements.find(name);
    const shard::SpecPointer spec = grid->dense_spec(
        layout::layout_of({found != placements.end() ? found->second : Placement()},
                          tensor.sizes().vec(), {shards}),
        layout::order_of(tensor.sizes(), tensor.strides()));
    const bool has_values = i >= subject.parameters && found == placements.end();
    const at::Tensor local =
        has_values ? shard::dense_copy(dispatch::bring_to(tensor.detach(), device), *spec)
                   : tensor.new_empty_strided(spec->local_sizes, spec->local_strides,
                                              tensor.options().device(c10::kMeta));
    swaps.emplace_back(tensor, shard::LocalShard::wrap(grid, spec, local, /*is_exposed=*/true));
  }
  return swaps;
}

}  // namespace

DryTraces::DryTraces(Call call, graph::Goal goal, c10::Device device, bool are_separate)
    : call_(std::move(call)),
      goal_(goal),
      device_(device),
      are_separate_(are_separate),
      buffers_(graph::give_buffers_values(call_.subject)) {
  for (Input& input : call_.inputs) input.tensor = graph::with_values(input.tensor);
  if (call_.batches.empty()) call_.inputs = batch_inputs(call_);
  for (const Input& input : call_.inputs) {
    const at::Tensor& tensor = input.tensor;
    const bool is_dense = !dispatch::is_plain(tensor) || tensor.is_non_overlapping_and_dense();
    arguments_.push_back(is_dense ? tensor : tensor.contiguous());
  }
  Progress::note("tracing the model");
  traces_[1].trace = trace(1, {}, arguments_);
}

graph::Trace DryTraces::trace(int shards, const std::map<std::string, Placement>& placements,
                              const graph::Tensors& arguments) const {
  std::optional<graph::Trace> made;
  try {
    const auto swaps = show_as_shards(call_.subject, shards, placements, device_);
    made = trace_call(call_, arguments,
                      {.goal = goal_,
                       .device = device_,
                       .has_weights = graph::has_weights(call_.subject),
                       .counts_targets = !are_separate_},
                      goal_ == graph::Goal::loss && (!are_separate_ || !call_.batches.empty()));
  } catch (...) {
    call_.subject.rewind();
    throw;
  }
  call_.subject.rewind();
  return std::move(*made);
}

bool DryTraces::add(int shards, bool must) {
  if (traces_.contains(shards)) return true;
  Progress::note(concat("tracing the model with tp=", shards));
  Entry entry{shard::choose_placements(traces_.at(1).trace.capture, shards)};
  if (entry.placements.empty() && !must) return false;
  try {
    entry.trace = trace(shards, entry.placements, arguments_);
  } catch (const std::exception& error) {
    if (must || std::string_view(error.what()).starts_with("KeyboardInterrupt")) throw;
    return false;
  }
  traces_[shards] = std::move(entry);
  return true;
}

int64_t DryTraces::rows() const {
  return call_.batches.empty() ? count_rows(call_.name, call_.inputs) : std::ssize(call_.batches);
}

shard::Partition DryTraces::partition(int shards, shard::Partitioning request) const {
  for (const Input& input : call_.inputs) {
    request.dims.push_back(input.dim);
    request.is_fixed.push_back(input.is_given);
  }
  request.is_for_planning = true;
  const graph::Trace& trace = traces_.at(shards).trace;
  const graph::Inputs sources{call_.subject.state, arguments_, trace.constants};
  return shard::partition(
      trace.capture, request, [&](const graph::Source& source) { return sources[source]; }, 0);
}

graph::Capture DryTraces::separate(int shards, int64_t rows) const {
  const Entry& entry = traces_.at(shards);
  graph::Capture capture = call_.batches.empty()
                               ? trace(shards, entry.placements, first_rows(call_, rows)).capture
                               : entry.trace.capture;
  graph::classify_updates(capture);
  compile::optimize_microbatch(capture, goal_);
  return capture;
}

}  // namespace headrace::pipeline
