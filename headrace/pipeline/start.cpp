#include "headrace/pipeline/start.h"

#include <algorithm>
#include <utility>

#include "headrace/dispatch/modes.h"
#include "headrace/dispatch/random.h"
#include "headrace/pipeline/replica_rows.h"

namespace headrace::pipeline {
namespace {

// The parameters, the modules, the modes, and the arguments with a checksum of each.
runtime::Facts facts_of(const Call& call) {
  runtime::Facts facts{{.about = runtime::Fact::About::call,
                        .subject = "the code for grad mode, the default dtype and autocast",
                        .value = dispatch::describe_modes()}};
  for (size_t i = 0; i < call.subject.parameters; ++i)
    facts.push_back(runtime::fact_of(call.subject.state[i]));
  std::vector<Input> inputs = call.batches.empty() ? call.inputs : std::vector<Input>();
  for (size_t i = 0; i < call.batches.size(); ++i) {
    for (const Input& input : call.batches[i]->inputs)
      inputs.push_back(
          {.name = concat(input.name, " of batch ", i), .tensor = input.tensor, .dim = 0});
  }
  const auto of_batch = call.is_on_all_replicas && call.batches.empty()
                            ? runtime::Fact::About::call
                            : runtime::Fact::About::batch;
  for (const Input& input : inputs) {
    const std::string split = input.dim ? ", split along " + std::to_string(*input.dim) : ", whole";
    facts.push_back({.about = of_batch,
                     .subject = "argument \"" + input.name + '"',
                     .value = runtime::kind_of(input.tensor) + split});
  }
  facts.push_back({.about = runtime::Fact::About::model,
                   .subject = "the checksum of the modules' types and training flags",
                   .value = runtime::checksum(call.outline())});
  for (const Input& input : inputs) {
    // The replicas add up its gradient.
    const bool is_common = !input.dim && input.tensor.requires_grad();
    facts.push_back({.about = is_common ? runtime::Fact::About::model : of_batch,
                     .subject = "the checksum of the values in \"" + input.name + '"',
                     .value = runtime::checksum_of(input.tensor)});
  }
  return facts;
}

}  // namespace

Start agree_on(const Call& call, runtime::Facts more, runtime::Coordinator& coordinator) {
  runtime::Coordinator::SyncPoint point{
      .topic = "starting", .facts = facts_of(call), .seed = dispatch::next_seed()};
  std::ranges::move(more, std::back_inserter(point.facts));
  const bool joins_rows = call.joins_replicas && coordinator.replicas() > 1;
  if (joins_rows && !call.is_on_all_replicas) offer_rows(call, point);
  runtime::Coordinator::Received gathered = coordinator.sync(std::move(point));
  if (joins_rows)
    return {.seed = gathered.first_seed, .replicas_inputs = std::move(gathered.replicas)};
  return {.seed = coordinator.replica() == 0
                      ? gathered.own_seed
                      : dispatch::mix_seed(~gathered.own_seed, coordinator.replica())};
}

}  // namespace headrace::pipeline
