#include "headrace/pipeline/eager/stages.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <numeric>

#include "headrace/base/environment.h"
#include "headrace/pipeline/sharded.h"
#include "headrace/pipeline/verification.h"
#include "headrace/runtime/records.h"

namespace headrace::pipeline {
namespace {

EagerLayout shared_layout(runtime::Coordinator& coordinator, const detail::Chain& chain,
                          const Settings& settings) {
  std::vector<std::string> names = layer_names(chain);
  coordinator.sync({.topic = "planning eager stages",
                    .facts = {{runtime::Fact::About::model, "the list of layers", join(names)}}});
  const std::string decided = coordinator.decide("planning eager stages", [&] {
    EagerLayout layout = make_layout(chain, settings);
    return runtime::encode(std::pair(std::move(layout.plan), std::move(layout.bounds)));
  });
  auto [plan, bounds] = runtime::decode<std::pair<Plan, std::vector<size_t>>>(decided);
  return {.layers = std::move(names), .bounds = std::move(bounds), .plan = std::move(plan)};
}

detail::Chain chain_of(const Call& call) {
  if (!call.chain) {
    fail<ArgumentError>(call.name, ": eager stages run a model's layers in turn, but ",
                        call.unchained,
                        ". Pass its layers as a Sequential or a list, or use compile=True.");
  }
  if (const graph::NamedTensor* sharded = first_sharded(call)) {
    fail<ArgumentError>(call.name, ": \"", sharded->name, "\" is sharded, which only compiled ",
                        "stages can take. Leave out compile=False.");
  }
  return call.chain();
}

// A replica may make other calls alone, and the replicas must check their steps together.
std::string kind_of_call(const Call& call) {
  return call.outline() + (call.joins_replicas ? " step" : "");
}

// The targets go to the loss whole, and an argument with other rows whole to each micro-batch.
void assign_inputs(std::vector<Input>& inputs, size_t targets, int64_t rows,
                   const std::optional<JointInputs>& joint, EagerBatch::Whole& whole) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    Input& input = inputs[i];
    if (i + targets >= inputs.size()) {
      input = whole.targets.emplace_back(joint ? joint->inputs[i] : input);
      input.dim.reset();
      continue;
    }
    if (joint) input.dim = joint->inputs[i].dim;
    if (input.dim && input.tensor.size(*input.dim) != rows) {
      if (joint) refuse_mixing('"' + input.name + "\" has other rows than the first argument");
      input.dim.reset();
    }
    whole.dims.push_back(input.dim);
  }
}

}  // namespace

void EagerStages::lay_out(const Call& call, const detail::Chain& chain) {
  const Settings& settings = *settings_;
  if (executor_->coordinator() && layout_) {
    fail<ArgumentError>(call.name, ": the model's layers have changed since they were shared out ",
                        "among the processes. Save the model, and load it into a new pipeline.");
  }
  EagerLayout layout = executor_->coordinator()
                           ? shared_layout(*executor_->coordinator(), chain, settings)
                           : make_layout(chain, settings);
  assign_devices(layout.plan, call, settings);
  if (dumping(Dump::plan)) dump("plan", concat(layout.plan));
  plan_ = layout.plan;
  layout_ = std::make_shared<const EagerLayout>(std::move(layout));
}

std::shared_ptr<EagerBatch> EagerStages::make_batch(const Call& call, detail::Chain chain,
                                                    std::vector<Chunk> chunks, graph::Goal goal) {
  if (!layout_ || !layout_->fits(chain)) {
    const auto timed = parameters_.fetch_held(call.subject.state);
    lay_out(call, chain);
  }
  plan_.value().barriers.clear();
  const bool has_devices = !settings_->devices.empty();
  parameters_.settle(call.name, call.subject, layout_->plan,
                     has_devices ? homes_of(call.subject, chain, *layout_) : runtime::Homes(),
                     /*is_eager=*/true);
  std::shared_ptr<void> fetched = parameters_.fetch_held(call.subject.state);
  auto batch = std::make_shared<EagerBatch>(executor_, settings_, layout_, std::move(chain),
                                            weights_of(call.subject), std::move(chunks));
  batch->fetched_weights = std::move(fetched);
  if (goal == graph::Goal::loss && executor_->replicas() > 1)
    batch->buckets = make_buckets(call, call, goal);
  if (settings_->spans_devices()) batch->replicate(call.subject);
  if (executor_->coordinator()) batch->restrict_access(call.subject, parameters_.holdings());
  return batch;
}

void EagerStages::dry_run(const Call& call, const std::vector<Input>& inputs,
                          std::vector<std::optional<int64_t>> dims, int64_t rows,
                          const RowRegistry& microbatches, bool keeps_rows) {
  Chunk chunk{.rows = rows};
  for (const Input& input : inputs) chunk.views.push_back(independent_copy(input.tensor));
  chunk.arguments = chunk.views;
  const std::vector<std::string> barriers = plan_.value().barriers;
  const std::shared_ptr<EagerBatch> batch = make_batch(call, chain_of(call), {std::move(chunk)});
  plan_.value().barriers = barriers;
  batch->set_streams(comm::Streams(accelerators_of(call, *settings_)));
  batch->keep_exact({.dims = std::move(dims)});
  batch->dry_run(microbatches, keeps_rows);
}

std::shared_ptr<EagerBatch> EagerStages::bind_unsplit(const Call& call,
                                                      const std::vector<Input>& inputs,
                                                      graph::Goal goal, uint64_t seed) {
  const auto batch = make_batch(call, chain_of(call),
                                {whole_chunk(call.name, inputs, seed_of_part(seed, 0))}, goal);
  batch->keep_apart();
  return batch;
}

// The run that found the mixing has been taken back, but for what the layers keep outside their
// modules. A trial shows whether that matters, since the next run then computes otherwise.
std::shared_ptr<EagerBatch> EagerStages::bind_mixed(const Call& call,
                                                    const std::vector<Input>& inputs,
                                                    graph::Goal goal, uint64_t seed,
                                                    Mixing& mixing) {
  std::shared_ptr<EagerBatch> trial;
  std::vector<std::optional<int64_t>> dims;
  if (!std::exchange(mixing.has_run, true)) {
    std::vector<Input> copies = inputs;
    for (Input& input : copies) input.tensor = independent_copy(input.tensor);
    for (const Input& input : inputs) dims.push_back(input.dim);
    dims.resize(dims.size() - chain_of(call).targets);
    trial = bind_unsplit(call, copies, goal, seed);
    trial->set_streams(comm::Streams(accelerators_of(call, *settings_)));
    trial->compare_with(nullptr, dims);
    trial->run_trial(goal);
    trial->fetched_weights.reset();
    call.subject.rewind();
  }
  std::shared_ptr<EagerBatch> batch = bind_unsplit(call, inputs, goal, seed);
  if (trial) batch->compare_with(trial.get(), std::move(dims));
  plan_.value().barriers = {mixing.cause +
                            ". Cost: the batch runs as one micro-batch, with no overlap."};
  return batch;
}

std::shared_ptr<Batch> EagerStages::bind_whole(const Call& call, graph::Goal goal, uint64_t seed,
                                               const runtime::Messages& replicas_inputs) {
  detail::Chain chain = chain_of(call);
  std::vector<Input> inputs = batch_inputs(call);
  const int64_t rows = count_rows(call.name, inputs);
  std::optional<JointInputs> joint;
  if (call.joins_replicas && executor_->replicas() > 1)
    joint = join_replicas(call, inputs, replicas_inputs, executor_->coordinator()->replica());
  const auto mixing = mixing_.find(call.outline());
  // Only several rows can show that they are mixed, so the first micro-batch has at least two.
  const auto divide = [&](int64_t own) {
    return even_rows(own, std::clamp<int64_t>(own - 1, 1, settings_->microbatches));
  };
  if (!joint && mixing != mixing_.end())
    return bind_mixed(call, inputs, goal, seed, mixing->second);
  if (!joint && divide(rows).size() == 1) return bind_unsplit(call, inputs, goal, seed);
  EagerBatch::Whole whole{
      .are_apart = joint && joint->are_apart, .seed = seed, .traces = &loss_traces_};
  std::tie(whole.rows, whole.owners) =
      rows_by_microbatch(joint ? joint->rows : std::vector{rows}, divide);
  assign_inputs(inputs, chain.targets, rows, joint, whole);
  std::vector<Chunk> chunks = split(inputs, divide(rows), seed);
  const size_t first =
      std::ranges::find(whole.owners, joint ? executor_->coordinator()->replica() : 0) -
      whole.owners.begin();
  for (size_t i = 0; i < chunks.size(); ++i) chunks[i].seed = seed_of_part(seed, first + i);
  const int64_t all_rows = std::reduce(whole.rows.begin(), whole.rows.end());
  auto& checked = checked_[concat(kind_of_call(call), ' ', join(whole.rows))];
  if (!checked) checked = std::make_shared<Checked>();
  whole.checked = checked;
  whole.check_forward = [this, &call, all_rows, dims = whole.dims,
                         all = joint ? joint->inputs : inputs](const RowRegistry& microbatches,
                                                               bool keeps_rows) {
    dry_run(call, all, dims, all_rows, microbatches, keeps_rows);
  };
  const auto batch = make_batch(call, std::move(chain), std::move(chunks), goal);
  whole.locate = call.subject.locate;
  whole.barriers = &plan_.value().barriers;
  batch->keep_exact(std::move(whole));
  return batch;
}

std::shared_ptr<Batch> EagerStages::bind_separate(const Call& call, graph::Goal goal,
                                                  std::vector<Chunk> chunks) {
  const auto batch = make_batch(call, chain_of(call), std::move(chunks), goal);
  std::vector<detail::Chain> chains;
  chains.reserve(call.batches.size());
  for (const Call* own : call.batches) chains.push_back(chain_of(*own));
  if (!chains.empty()) batch->keep_apart(std::move(chains));
  return batch;
}

OutputShapes EagerStages::probe(const Call& call, int64_t rows) {
  const c10::NoGradGuard no_grad;
  Chunk chunk{.rows = rows, .views = first_rows(call, rows)};
  for (at::Tensor& argument : chunk.views) argument = argument.clone();
  const std::shared_ptr<EagerBatch> batch = make_batch(call, chain_of(call), {std::move(chunk)});
  batch->set_streams(comm::Streams(accelerators_of(call, *settings_)));
  const Gathered larger = batch->forward_apart();
  OutputShapes shapes{.rows = rows};
  for (const Output& output : larger.microbatches[0].tensors)
    shapes.sizes.emplace_back(output.tensor.sizes());
  return shapes;
}

}  // namespace headrace::pipeline
