#include "headrace/pipeline/compiled/stages.h"

#include <malloc.h>

#include <algorithm>
#include <utility>

#include "headrace/base/dump.h"
#include "headrace/compile/passes.h"
#include "headrace/graph/relocation.h"
#include "headrace/pipeline/compiled/batch.h"
#include "headrace/pipeline/distributed/records.h"
#include "headrace/pipeline/microbatch.h"
#include "headrace/pipeline/placement.h"
#include "headrace/pipeline/sharded.h"
#include "headrace/pipeline/stash.h"

namespace headrace::pipeline {
namespace {

graph::Capture capture_call(const Call& call, graph::Goal goal, const graph::Tensors& tensors,
                            uint64_t seed, const std::vector<c10::Device>& devices) {
  const std::vector<graph::NamedTensor> arguments = named_arguments(call, tensors);
  try {
    const Stash stash;  // a capture that is refused midway leaves nothing stashed
    if (call.capture) return call.capture(arguments, seed);
    const graph::Subject subject = with_whole_outputs(call.subject);
    if (devices.empty()) return graph::capture(subject, arguments, goal, seed);
    graph::Capture capture = graph::capture_on(devices[0], subject, arguments, goal, seed);
    check_on_one_device(capture, devices[0]);
    retarget(capture, devices[0], devices[0]);  // for the devices that have no index
    return capture;
  } catch (const graph::CarriedState&) {
    throw;
  } catch (const CaptureError& error) {
    if (first_sharded(call) != nullptr) throw;
    throw NeedsEagerStages(error.what());
  }
}

// The statistics of a sharded batch come from plain arithmetic, in which nothing can be pooled.
void check_deferrable(const Call& call, const graph::Capture& capture) {
  for (const graph::Update& update : capture.updates) {
    const std::string& name = capture.sources[update.source].name;
    if (!name.ends_with("running_mean") ||
        std::ranges::count(capture.statistics, update.source, &graph::Statistics::running_mean) > 0)
      continue;
    fail<ArgumentError>(call.name, ": \"", name, "\" follows a sharded input, so it cannot be ",
                        "deferred. Leave out deferred_batch_norm, or replicate that input.");
  }
}

}  // namespace

std::shared_ptr<Batch> CompiledStages::bind(const Call& call, graph::Goal goal,
                                            std::vector<Chunk> chunks) {
  const bool is_sharded = first_sharded(call) != nullptr;
  std::optional<Call> pieces = is_sharded ? std::optional(with_pieces(call)) : std::nullopt;
  const Call& local = pieces ? *pieces : call;
  const compile::CallKey key(local.subject.state, local.arguments, local.attributes, goal,
                             !site_->settings.devices.empty());
  variants_.begin_call();
  std::vector<std::shared_ptr<const Variant>> variants;
  variants.reserve(chunks.size());
  for (const Chunk& chunk : chunks) {
    variants.push_back(variant_for(key, call, local, goal, chunk.arguments, chunk.seed));
  }
  // One size of micro-batch does not show which dimensions follow the rows, so capture another.
  std::optional<OutputShapes> probe;
  if (goal == graph::Goal::outputs && chunks.size() > 1 && chunks[0].rows == chunks.back().rows) {
    probe = {.rows = 2 * chunks[0].rows};
    const auto larger =
        variant_for(key, call, local, goal, first_rows(call, probe->rows), chunks[0].seed);
    for (const graph::Output& output : larger->capture().outputs) {
      probe->sizes.push_back(output.ref.type.sizes);
    }
  }
  site_->residence.settle(call, layout_->plan, homes_of_state(call), /*is_eager=*/false);
  if (pieces) *pieces = with_pieces(call);  // which may have moved
  const auto batch = std::make_shared<CompiledBatch>(site_, layout_, local, std::move(chunks),
                                                     variants, std::move(probe));
  batch->pieces = std::move(pieces);
  return batch;
}

std::shared_ptr<const Variant> CompiledStages::variant_for(const compile::CallKey& key,
                                                           const Call& call, const Call& local,
                                                           graph::Goal goal,
                                                           const graph::Tensors& arguments,
                                                           uint64_t seed) {
  auto variant = variants_.find<Variant>(key, local.subject.state, arguments, seed);
  if (!variant) {
    variant = make_variant(call, goal, arguments, seed);
    variants_.add(key, arguments, variant);
    if (call.capture && !variants_.find<Variant>(key, call.subject.state, arguments, seed)) {
      fail<ArgumentError>(call.name, ": the model reads values or shapes from these inputs that ",
                          "differ from the example's, so it might take another path. Split it ",
                          "with an example like them, or call the pipe itself.");
    }
  }
  return variant;
}

std::shared_ptr<const Variant> CompiledStages::make_variant(const Call& call, graph::Goal goal,
                                                            const graph::Tensors& tensors,
                                                            uint64_t seed) {
  graph::Capture capture = capture_call(call, goal, tensors, seed, site_->settings.devices);
  for (const std::string& warning : capture.warnings) site_->warn_once("Pipeline: " + warning);
  if (site_->settings.deferred_batch_norm && first_sharded(call) != nullptr)
    check_deferrable(call, capture);
  if (!call.is_verbatim) compile::optimize_microbatch(capture, goal);
  if (dumping(Dump::graph)) dump("graph", concat(capture));
  if (!layout_) lay_out(call, capture);
  if (const std::vector<c10::Device>& devices = layout_->devices.by_stage; !devices.empty()) {
    for (const auto& [name, stage] : home_stages(capture, layout_->cut)) {
      homes_.try_emplace(name, devices[stage]);
    }
  }
  const auto busy = site_->keep_busy();
  return std::make_shared<const Variant>(std::move(capture), layout_->cut, layout_->devices,
                                         call.is_verbatim);
}

void CompiledStages::lay_out(const Call& call, const graph::Capture& capture) {
  const Settings& settings = site_->settings;
  std::optional<CompiledLayout> made;
  // Operators are timed with the cores that a rank has.
  const auto make = [&] {
    site_->run(comm::Streams(accelerators_of(call, settings)), [&](const comm::Transport& self) {
      if (self.rank() == 0) made = make_layout(capture, settings);
    });
  };
  if (site_->crew) {
    // No two processes would measure the same times.
    const std::string decided = site_->crew->decide("planning compiled stages", [&] {
      make();
      return encode(std::pair(made.value().plan, made.value().cut));
    });
    auto [plan, cut] = decode<std::pair<Plan, graph::Cut>>(decided);
    made = {.cut = std::move(cut), .plan = std::move(plan)};
  } else {
    make();
  }
  CompiledLayout& layout = made.value();
  assign_devices(layout.plan, call, settings);
  if (!settings.devices.empty()) {
    layout.devices.captured = settings.devices[0];
    for (const StagePlan& stage : layout.plan.stages)
      layout.devices.by_stage.push_back(stage.device);
  }
  if (dumping(Dump::plan)) dump("plan", concat(layout.plan));
  layout_ = std::make_shared<const CompiledLayout>(std::move(layout));
  // Capturing and timing ran real kernels, and left free memory in arenas that steps may not use.
  malloc_trim(0);
}

Homes CompiledStages::homes_of_state(const Call& call) const {
  Homes homes;
  if (layout_->devices.by_stage.empty()) return homes;
  for (const graph::NamedTensor& entry : call.subject.state) {
    const auto home = homes_.find(entry.name);
    homes.push_back(home != homes_.end() ? std::optional(home->second) : std::nullopt);
  }
  return homes;
}

}  // namespace headrace::pipeline
