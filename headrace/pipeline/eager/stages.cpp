#include "headrace/pipeline/eager/stages.h"

#include <c10/core/GradMode.h>

#include "headrace/base/dump.h"
#include "headrace/pipeline/distributed/records.h"
#include "headrace/pipeline/eager/probe.h"
#include "headrace/pipeline/sharded.h"

namespace headrace::pipeline {
namespace {

EagerLayout shared_layout(Crew& crew, const detail::Chain& chain, const Settings& settings) {
  std::vector<std::string> names = layer_names(chain);
  crew.meet({.topic = "planning eager stages",
             .facts = {{Fact::About::model, "the list of layers", join(names)}}});
  const std::string decided = crew.decide("planning eager stages", [&] {
    EagerLayout layout = make_layout(chain, settings);
    return encode(std::pair(std::move(layout.plan), std::move(layout.bounds)));
  });
  auto [plan, bounds] = decode<std::pair<Plan, std::vector<size_t>>>(decided);
  return {.layers = std::move(names), .bounds = std::move(bounds), .plan = std::move(plan)};
}

}  // namespace

void EagerStages::lay_out(const Call& call, const detail::Chain& chain) {
  const Settings& settings = site_->settings;
  if (site_->crew && layout_) {
    fail<ArgumentError>(call.name, ": the model's layers have changed since they were shared out ",
                        "among the processes. Save the model, and load it into a new pipeline.");
  }
  EagerLayout layout =
      site_->crew ? shared_layout(*site_->crew, chain, settings) : make_layout(chain, settings);
  assign_devices(layout.plan, call, settings);
  if (dumping(Dump::plan)) dump("plan", concat(layout.plan));
  layout_ = std::make_shared<const EagerLayout>(std::move(layout));
}

std::shared_ptr<EagerBatch> EagerStages::make_batch(const Call& call, std::vector<Chunk> chunks) {
  if (!call.chain) {
    fail<ArgumentError>(call.name, ": eager stages run a model's layers in turn, but ",
                        call.unchained,
                        ". Pass its layers as a Sequential or a list, or use compile=True.");
  }
  if (const graph::NamedTensor* sharded = first_sharded(call)) {
    fail<ArgumentError>(call.name, ": \"", sharded->name, "\" is sharded, which only compiled ",
                        "stages can take. Leave out compile=False.");
  }
  detail::Chain chain = call.chain();
  if (!layout_ || !layout_->fits(chain)) lay_out(call, chain);
  const bool has_devices = !site_->settings.devices.empty();
  site_->residence.settle(call, layout_->plan,
                          has_devices ? homes_of(call.subject, chain, *layout_) : Homes(),
                          /*is_eager=*/true);
  auto batch = std::make_shared<EagerBatch>(site_, layout_, std::move(chain),
                                            weights_of(call.subject), std::move(chunks));
  if (site_->settings.spans_devices()) batch->replicate(call.subject);
  if (site_->crew) batch->restrict_access(call.subject);
  return batch;
}

std::shared_ptr<Batch> EagerStages::bind(const Call& call, graph::Goal /*goal*/,
                                         std::vector<Chunk> chunks) {
  return make_batch(call, std::move(chunks));
}

void EagerStages::add_probe(const Call& call, Gathered& gathered) {
  if (!needs_probe(gathered)) return;
  const Outputs& first = gathered.microbatches[0];
  // Processes describe the same call in other words, and must all decide alike.
  std::string shapes = concat(first.rows, site_->crew ? "" : call.arguments + call.attributes);
  for (const Output& output : first.tensors) shapes += concat(output.tensor.sizes());
  if (shapes != probed_shapes_) {
    const c10::NoGradGuard no_grad;
    Chunk chunk{.rows = 2 * first.rows, .views = first_rows(call, 2 * first.rows)};
    for (at::Tensor& argument : chunk.views) argument = argument.clone();
    probe_ = {.rows = chunk.rows};
    probed_shapes_.clear();
    const std::shared_ptr<EagerBatch> batch = make_batch(call, {std::move(chunk)});
    batch->set_streams(comm::Streams(accelerators_of(call, site_->settings)));
    const Gathered larger = batch->forward_apart();
    for (const Output& output : larger.microbatches[0].tensors) {
      probe_.sizes.emplace_back(output.tensor.sizes());
    }
    probed_shapes_ = std::move(shapes);
  }
  gathered.probe = probe_;
}

}  // namespace headrace::pipeline
