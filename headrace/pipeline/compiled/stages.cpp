#include "headrace/pipeline/compiled/stages.h"

#include <utility>

#include "headrace/base/dump.h"
#include "headrace/graph/passes.h"
#include "headrace/pipeline/compiled/batch.h"
#include "headrace/pipeline/stash.h"

namespace headrace::pipeline {
namespace {

graph::Capture capture_call(const Call& call, graph::Goal goal, const graph::Tensors& tensors,
                            uint64_t seed) {
  std::vector<graph::NamedTensor> arguments;
  arguments.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) {
    arguments.push_back({.name = call.inputs[arguments.size()].name, .tensor = tensor});
  }
  try {
    const Stash stash;  // a capture that is refused midway leaves nothing stashed
    return graph::capture(call.subject, arguments, goal, seed);
  } catch (const graph::CarriedState&) {
    throw;
  } catch (const CaptureError& error) {
    throw NeedsEagerStages(error.what());
  }
}

}  // namespace

std::shared_ptr<Batch> CompiledStages::bind(const Call& call, graph::Goal goal) {
  std::vector<Chunk> chunks = split(call, site_->settings.microbatches);
  const CallKey key(call, goal);
  variants_.begin_call();
  std::vector<std::shared_ptr<const Variant>> variants;
  variants.reserve(chunks.size());
  for (const Chunk& chunk : chunks) {
    variants.push_back(variant_for(key, call, goal, chunk.arguments, chunk.seed));
  }
  // One size of micro-batch does not show which dimensions follow the rows, so capture another.
  std::optional<OutputShapes> probe;
  if (goal == graph::Goal::outputs && chunks.size() > 1 && chunks[0].rows == chunks.back().rows) {
    probe = {.rows = 2 * chunks[0].rows};
    const auto larger = variant_for(key, call, goal, first_rows(call, probe->rows), chunks[0].seed);
    for (const graph::Output& output : larger->capture().outputs) {
      probe->sizes.push_back(output.ref.type.sizes);
    }
  }
  return std::make_shared<CompiledBatch>(site_, layout_, call, std::move(chunks), variants,
                                         std::move(probe));
}

std::shared_ptr<const Variant> CompiledStages::variant_for(const CallKey& key, const Call& call,
                                                           graph::Goal goal,
                                                           const graph::Tensors& arguments,
                                                           uint64_t seed) {
  auto variant = variants_.find(key, call, arguments, seed);
  if (!variant) {
    variant = make_variant(call, goal, arguments, seed);
    variants_.add(key, arguments, variant);
  }
  return variant;
}

std::shared_ptr<const Variant> CompiledStages::make_variant(const Call& call, graph::Goal goal,
                                                            const graph::Tensors& tensors,
                                                            uint64_t seed) {
  graph::Capture capture = capture_call(call, goal, tensors, seed);
  for (const std::string& warning : capture.warnings) site_->warn_once(warning);
  graph::clean_up(capture);
  if (dumping(Dump::graph)) dump("graph", concat(capture));
  if (!layout_) {
    // Operators are timed with the cores that a rank has.
    site_->threads.run([&](const comm::Transport& self) {
      if (self.rank() != 0) return;
      layout_ = std::make_shared<const CompiledLayout>(make_layout(capture, site_->settings));
    });
    if (dumping(Dump::plan)) dump("plan", concat(layout_->plan));
  }
  return std::make_shared<const Variant>(std::move(capture), layout_->cut);
}

}  // namespace headrace::pipeline
