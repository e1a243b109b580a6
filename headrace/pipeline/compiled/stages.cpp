#include "headrace/pipeline/compiled/stages.h"

#include <algorithm>
#include <array>
#include <list>
#include <utility>

#include "headrace/base/environment.h"
#include "headrace/compile/passes.h"
#include "headrace/graph/side_effects.h"
#include "headrace/pipeline/compiled/expert_parallel.h"
#include "headrace/pipeline/compiled/separate_batch.h"
#include "headrace/pipeline/compiled/sharing.h"
#include "headrace/pipeline/compiled/whole_batch.h"
#include "headrace/pipeline/microbatch.h"
#include "headrace/pipeline/placement.h"
#include "headrace/pipeline/sharded.h"
#include "headrace/pipeline/stash.h"

namespace headrace::pipeline {
namespace {

// They differ in what a mask or an index selects from each micro-batch.
constexpr size_t kMostPartitions = 4;

// What is kept with each known capture.
struct Compiled {
  // For a micro-batch that is a batch of its own. The second may send tokens to experts.
  std::array<std::shared_ptr<const Variant>, 2> variants;
  std::string obstacle;               // to there being several
  std::list<Partitioned> partitions;  // for a whole batch, the latest first
};

Compiled& compiled_for(const compile::Traced& traced) {
  std::shared_ptr<void>& compiled = traced.known->compiled;
  if (!compiled) compiled = std::make_shared<Compiled>();
  return *static_cast<Compiled*>(compiled.get());
}

// Replicas that are apart each know only their own count, if that is a Python number. Their rows
// weigh it, as a mean over them of 1 does.
Call with_pooled_count(Call call, size_t batched) {
  call.subject.run = [run = std::move(call.subject.run), batched](const graph::Tensors& inputs) {
    graph::Result result = run(inputs);
    if (result.outputs.size() == 2 && !graph::follows_batch(result.outputs[1])) {
      const at::Tensor rows = inputs[batched].detach();
      const at::Tensor one = rows.eq(rows).logical_or(rows.ne(rows)).mean(c10::kDouble);
      result.outputs[1] = one.mul(result.outputs[1].to(one.device()));
    }
    return result;
  };
  return call;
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

// Whether the batch dimensions that were found are those of the replicas' rows. A model that mixes
// its rows looks like one whose sequences come first, unless the operator is one for sequences.
bool finds_rows(const std::string& caller, const JointInputs& joint,
                const shard::Partition& partition) {
  const std::string op = partition.obstacle.substr(0, partition.obstacle.find(" at "));
  const bool is_for_sequences =
      op.find("attention") != std::string::npos || op.find("rnn") != std::string::npos;
  const Input& first =
      *std::ranges::find_if(joint.inputs, &std::optional<int64_t>::has_value, &Input::dim);
  const bool is_clear = partition.is_split && partition.barriers.empty();
  if (is_for_sequences && !is_clear && !first.is_given && first.dim == 0) {
    fail<ArgumentError>(caller, ": the replicas' rows may lie along another dimension of \"",
                        first.name, "\" than the first, along which ", partition.obstacle,
                        ". Name each argument's dimension in chunk_spec.");
  }
  if (!is_clear || is_for_sequences) return is_clear;
  for (size_t i = 0; i < joint.inputs.size(); ++i) {
    const Input& input = joint.inputs[i];
    if (!input.dim || !partition.dims[i] || partition.dims[i] == input.dim) continue;
    if (first.is_given) return false;
    fail<ArgumentError>(caller, ": the replicas' rows may lie along dimension ", *input.dim, " or ",
                        *partition.dims[i], " of \"", input.name, "\". Along the former, ",
                        partition.obstacle, ". Name each argument's dimension in chunk_spec.");
  }
  return true;
}

void check_like_example(const Call& call, const compile::Traced& traced, const Chunk& chunk) {
  if (guards_hold(traced, call.subject.state, chunk.arguments, chunk.seed)) return;
  fail<ArgumentError>(call.name, ": the model reads values or shapes from these inputs that ",
                      "differ from the example's, so it might take another path. Split it ",
                      "with an example like them, or call the pipe itself.");
}

std::vector<Input> left_whole(std::vector<Input> inputs) {
  for (Input& input : inputs) {
    input.dim.reset();
    input.is_given = true;
  }
  return inputs;
}

void check_independent(const Call& call, const std::string& obstacle) {
  if (obstacle.empty()) return;
  fail<CaptureError>(call.name, ": the model ", obstacle, ", so its micro-batches depend on each ",
                     "other. Do that outside the model, or call step on the whole batch without ",
                     "per_microbatch.");
}

shard::Partitioning request_for(const std::vector<Input>& inputs, const JointInputs* joint,
                                int microbatches, int ranks) {
  shard::Partitioning request{.microbatches = static_cast<size_t>(microbatches),
                              .replicas = joint != nullptr ? joint->rows.size() : 1,
                              .ranks = static_cast<size_t>(ranks)};
  for (const Input& input : inputs) {
    request.dims.push_back(input.dim);
    request.is_fixed.push_back(input.is_given);
  }
  if (joint != nullptr && joint->are_apart) {
    for (const Input& input : inputs) request.is_late.push_back(input.dim.has_value());
    std::tie(request.rows, request.owners) = rows_by_microbatch(
        joint->rows, [&](int64_t rows) { return even_rows(rows, microbatches); });
  }
  return request;
}

}  // namespace

graph::Trace trace_call(const Call& call, const graph::Tensors& tensors,
                        const graph::Tracing& tracing, bool divides) {
  const std::vector<graph::NamedTensor> arguments = named_arguments(call, tensors);
  const Stash stash;  // a capture that is refused midway leaves nothing stashed
  if (call.trace) return call.trace(arguments, tracing.seed);
  graph::Subject subject = with_whole_outputs(call.subject);
  if (divides) {
    subject.run = [run = std::move(subject.run)](const graph::Tensors& inputs) {
      graph::Result result = run(inputs);
      result.outputs = divide_by_count(std::move(result.outputs));
      return result;
    };
  }
  graph::Trace trace = graph::trace(subject, arguments, tracing);
  if (tracing.device) {
    check_on_one_device(trace.capture, *tracing.device);
    retarget(trace.capture, *tracing.device,
             *tracing.device);  // for the devices that have no index
  }
  return trace;
}

void CompiledStages::forget_captures() { std::ranges::for_each(tracers_, &compile::Tracer::clear); }

void CompiledStages::forget_varying_numbers() {
  if (executor_->coordinator() &&
      std::ranges::any_of(tracers_, &compile::Tracer::has_varying_numbers))
    forget_captures();
}

// A process borrows the other ranks' weights only once the model has turned out to read some.
compile::Traced CompiledStages::trace(const Call& call, const Call& local, graph::Goal goal,
                                      const graph::Tensors& arguments, uint64_t seed,
                                      bool divides) {
  const Settings& settings = *settings_;
  const bool is_settled = parameters_.is_settled();
  const bool is_spread = parameters_.are_elsewhere();
  const auto fetched = is_spread && reads_weights_ ? parameters_.fetch_all(call.subject) : nullptr;
  const auto run = [&](const graph::Tracing& tracing) {
    return trace_call(call, arguments, tracing, divides);
  };
  try {
    compile::Traced traced =
        tracers_.at(static_cast<size_t>(goal))
            .trace({.state = local.subject.state,
                    .arguments = arguments,
                    .tracing = {.goal = goal,
                                .seed = seed,
                                .device = settings.devices.empty()
                                              ? std::nullopt
                                              : std::optional(settings.devices[0]),
                                .has_weights =
                                    is_spread ? reads_weights_ : is_settled || !settings.weights,
                                .counts_targets = !settings.per_microbatch && call.batches.empty()},
                    .trace = run,
                    .key = local.key + (divides ? "/" : "")});
    note_traced_bytes(traced);
    return traced;
  } catch (const graph::CarriedState&) {
    throw;
  } catch (const CaptureError& error) {
    if (dynamic_cast<const graph::NeedsWeights*>(&error) != nullptr && is_spread && !call.trace &&
        !std::exchange(reads_weights_, true)) {
      call.subject.rewind();
      return trace(call, local, goal, arguments, seed, divides);
    }
    if (first_sharded(call) != nullptr) throw;
    throw NeedsEagerStages(error.what());
  }
}

Partitioned CompiledStages::partition(const Call& call, const Call& local,
                                      const compile::Traced& traced, graph::Goal goal,
                                      const Chunk& whole, const std::vector<Input>& inputs,
                                      const JointInputs* joint) {
  const Settings& settings = *settings_;
  shard::Partitioning request = request_for(
      inputs, joint, layout_ ? layout_->plan.schedule.microbatches() : settings.microbatches,
      settings.ranks);
  if (joint != nullptr) request.replica = static_cast<size_t>(executor_->coordinator()->replica());
  const graph::Inputs sources{
      .state = local.subject.state, .arguments = whole.arguments, .constants = traced.constants};
  const uint64_t seed = seed_of_part(whole.seed, 0);
  std::list<Partitioned>& known = compiled_for(traced).partitions;
  for (const Partitioned& each : known) {
    const graph::Capture& capture = each.partition->capture;
    compile::GatheringEvaluator values(
        capture.graph, [&](graph::ValueId value) { return sources[capture.source_of(value)]; },
        seed);
    if (each.request == request && each.partition->holds(values)) return each;
  }
  const auto split_into = [&](size_t microbatches) {
    shard::Partitioning own = request;
    own.microbatches = microbatches;
    return std::make_shared<shard::Partition>(shard::partition(
        traced.capture(), own, [&](const graph::Source& source) { return sources[source]; }, seed));
  };
  auto partition = split_into(request.microbatches);
  if (!request.rows.empty()) check_apart(call.name, *partition);
  if (!layout_) {
    const bool may_add =
        settings.may_add_microbatches && request.rows.empty() && partition->barriers.empty();
    lay_out(call, may_add ? whole.rows / static_cast<int64_t>(request.replicas) : 0,
            [&](const plan::Constraints& constraints, const Circumstances& circumstances) {
              const auto own = constraints.microbatches == settings.microbatches
                                   ? partition
                                   : split_into(constraints.microbatches);
              return plan_partition(*own, microbatch_of(*own, goal), goal, constraints,
                                    circumstances);
            });
    const auto planned = static_cast<size_t>(layout_->plan.schedule.microbatches());
    if (std::exchange(request.microbatches, planned) != planned) partition = split_into(planned);
  }
  // A replica serves the others' tokens only while it runs a micro-batch of its own.
  const bool is_even = std::ranges::all_of(partition->owners, [&](size_t owner) {
    return std::ranges::count(partition->owners, owner) * request.replicas ==
           partition->owners.size();
  });
  Partitioned made{.request = std::move(request), .partition = partition};
  for (shard::Round& round : partition->rounds) {
    auto& variants = made.variants.emplace_back();
    for (graph::Capture& graph : std::exchange(round.graphs, {}))
      variants.push_back(
          make_variant(call, std::move(graph), goal, round.graph_of.size(), is_even));
  }
  known.push_front(made);
  if (known.size() > kMostPartitions) known.pop_back();
  return made;
}

// The replicas' rows were joined before anything showed along which dimension they lie. Returns
// whether that was another.
bool CompiledStages::adopt_batch_dims(const std::string& caller, const JointInputs& joint,
                                      const Partitioned& partitioned) {
  const shard::Partition& partition = *partitioned.partition;
  if (joint.are_apart || settings_->choice || !partition.has_searched ||
      !finds_rows(caller, joint, partition))
    return false;
  bool has_changed = false;
  for (size_t i = 0; i < joint.inputs.size(); ++i) {
    const Input& input = joint.inputs[i];
    if (input.is_given || partition.dims[i] == input.dim ||
        (!partition.dims[i] && !joint.is_alike[i]))
      continue;
    has_changed |= dims_.try_emplace(input.name, partition.dims[i]).second;
  }
  return has_changed;
}

std::shared_ptr<Batch> CompiledStages::bind_whole(const Call& call, graph::Goal goal, uint64_t seed,
                                                  const runtime::Messages& replicas_inputs) {
  std::optional<Call> local_shards =
      first_sharded(call) != nullptr ? std::optional(with_shards(call)) : std::nullopt;
  const Call& local = local_shards ? *local_shards : call;
  std::vector<Input> inputs = batch_inputs(call);
  std::optional<JointInputs> joint;
  if (call.joins_replicas && executor_->replicas() > 1) {
    for (Input& input : inputs) {
      const auto found = dims_.find(input.name);
      if (found != dims_.end() && !input.is_given && found->second < input.tensor.dim())
        input.dim = found->second;
    }
    joint = join_replicas(call, inputs, replicas_inputs, executor_->coordinator()->replica());
    inputs = joint->inputs;
  }
  Chunk whole = whole_chunk(call.name, inputs, seed);
  const auto batched =
      std::ranges::find_if(inputs, &std::optional<int64_t>::has_value, &Input::dim);
  const bool is_loss = goal == graph::Goal::loss;
  compile::Traced traced =
      joint && joint->are_apart
          ? trace(with_pooled_count(call, batched - inputs.begin()), local, goal, whole.arguments,
                  seed_of_part(seed, 0), is_loss)
          : trace(call, local, goal, whole.arguments, seed_of_part(seed, 0), is_loss);
  const std::string empty = local_shards ? find_empty_shard(call) : "";
  Partitioned partitioned =
      partition(call, local, traced, goal, whole, empty.empty() ? inputs : left_whole(inputs),
                joint ? &*joint : nullptr);
  if ((joint && adopt_batch_dims(call.name, *joint, partitioned)) ||
      settle(call, !traced.weight_read.empty())) {
    call.subject.rewind();
    return bind_whole(call, goal, seed, replicas_inputs);
  }
  std::vector<std::string> barriers = partitioned.partition->barriers;
  if (!empty.empty())
    barriers = {
        concat("a rank's shard of \"", empty, "\" is empty, so the batch is one micro-batch")};
  report(barriers, traced.weight_read);
  if (local_shards) *local_shards = with_shards(call);  // which may have moved
  const CompiledBatch::Setup setup = set_up(call, local, goal, [&] {
    return needs_of(*partitioned.partition, partitioned.variants, layout_->plan.schedule,
                    parameters_.spans_replicas());
  });
  const auto batch = std::make_shared<WholeBatch>(setup, local, std::move(whole), std::move(traced),
                                                  std::move(partitioned), std::move(joint));
  batch->local_shards = std::move(local_shards);
  return batch;
}

std::shared_ptr<Batch> CompiledStages::bind_separate(const Call& call, graph::Goal goal,
                                                     std::vector<Chunk> chunks) {
  const bool is_sharded = first_sharded(call) != nullptr;
  std::optional<Call> local_shards = is_sharded ? std::optional(with_shards(call)) : std::nullopt;
  const Call& local = local_shards ? *local_shards : call;
  std::vector<compile::Traced> traces;
  std::vector<std::shared_ptr<const Variant>> variants;
  std::string weight_read;
  const auto trace_chunk = [&](const Call& own, const Chunk& chunk) {
    const bool divides = chunk.call != nullptr;
    if (is_sharded) return trace(own, with_shards(own), goal, chunk.arguments, chunk.seed, divides);
    return trace(own, own, goal, chunk.arguments, chunk.seed, divides);
  };
  const bool has_replicas = executor_->replicas() > 1;
  const bool is_divided = chunks.size() > 1 || has_replicas;
  const bool is_dealt = call.is_on_all_replicas && has_replicas;
  for (const Chunk& chunk : chunks) {
    const Call& own = chunk.call != nullptr ? *chunk.call : call;
    const compile::Traced& traced = traces.emplace_back(trace_chunk(own, chunk));
    Compiled& compiled = compiled_for(traced);
    auto& variant = compiled.variants.at(static_cast<size_t>(call.has_even_shares));
    if (!variant) {
      graph::Capture capture = traced.capture();
      compiled.obstacle = graph::classify_updates(capture);
      if (settings_->deferred_batch_norm && is_sharded) check_deferrable(call, capture);
      variant = make_variant(call, std::move(capture), goal, chunks.size(), call.has_even_shares);
    }
    if (is_divided) check_independent(call, compiled.obstacle);
    if (is_dealt) check_dealable(call, traced.capture());
    if (call.trace) check_like_example(call, traced, chunk);
    variants.push_back(variant);
    if (weight_read.empty()) weight_read = traced.weight_read;
  }
  if (settle(call, !weight_read.empty())) {
    call.subject.rewind();
    return bind_separate(call, goal, std::move(chunks));
  }
  report({}, weight_read);
  if (local_shards) *local_shards = with_shards(call);  // which may have moved
  const CompiledBatch::Setup setup = set_up(
      call, local, goal, [&] { return needs_with_updates(variants, layout_->plan.schedule); });
  const auto batch =
      std::make_shared<SeparateBatch>(setup, local, std::move(chunks), std::move(traces), variants);
  batch->local_shards = std::move(local_shards);
  return batch;
}

CompiledBatch::Setup CompiledStages::set_up(
    const Call& call, const Call& local, graph::Goal goal,
    c10::function_ref<std::vector<runtime::Need>()> needs) const {
  return {
      .executor = executor_,
      .settings = settings_,
      .layout = layout_,
      .fetched_weights = executor_->coordinator() != nullptr
                             ? parameters_.fetch(call.subject.state, local.subject.state, needs())
                             : nullptr,
      .buckets = make_buckets(call, local, goal)};
}

OutputShapes CompiledStages::probe(const Call& call, int64_t rows) {
  const std::optional<Call> local_shards =
      first_sharded(call) != nullptr ? std::optional(with_shards(call)) : std::nullopt;
  const compile::Traced traced = trace(call, local_shards ? *local_shards : call,
                                       graph::Goal::outputs, first_rows(call, rows), 0, false);
  OutputShapes shapes{.rows = rows};
  for (const graph::Output& output : traced.capture().outputs)
    shapes.sizes.push_back(output.ref.type.sizes);
  return shapes;
}

std::shared_ptr<const Variant> CompiledStages::make_variant(const Call& call,
                                                            graph::Capture capture,
                                                            graph::Goal goal, size_t microbatches,
                                                            bool may_send_tokens) {
  if (!call.is_verbatim) compile::optimize_microbatch(capture, goal);
  if (dumping(Dump::graph)) dump("graph", concat(capture));
  if (!layout_) {
    lay_out(call, 0, [&](const plan::Constraints& constraints, Circumstances circumstances) {
      circumstances.microbatches = static_cast<int>(microbatches);
      return plan_microbatch(capture, constraints, circumstances);
    });
  }
  const auto busy = executor_->keep_busy();
  Variant::Options options{.devices = layout_->devices,
                           .is_verbatim = call.is_verbatim,
                           .budgets = budgets_for(call, capture, microbatches)};
  if (const std::vector<c10::Device>& devices = layout_->devices.by_stage; !devices.empty()) {
    for (const auto& [name, stage] : home_stages(capture, layout_->cut)) {
      homes_.try_emplace(name, devices[stage]);
    }
  }
  if (parameters_.spans_replicas()) {
    const std::vector<bool> is_gathered = parameters_.find_gathered(call.subject);
    for (graph::Source& source : capture.sources)
      source.is_gathered = source.kind == graph::Source::Kind::state && is_gathered[source.index];
    if (may_send_tokens) {
      options.experts = send_tokens_to_experts(
          capture, layout_->cut,
          find_expert_shards(call.subject.state, parameters_, layout_->plan.schedule.placement()),
          executor_->coordinator()->replica_peers().with_timeout(
              comm::Seconds(settings_->timeout)));
    }
  }
  return std::make_shared<const Variant>(std::move(capture), layout_->cut, std::move(options));
}

bool CompiledStages::settle(const Call& call, bool has_read_weights) {
  reads_weights_ = has_read_weights;
  runtime::Homes homes;
  for (size_t i = 0; !layout_->devices.by_stage.empty() && i < call.subject.state.size(); ++i) {
    const auto home = homes_.find(call.subject.state[i].name);
    homes.push_back(home != homes_.end() ? std::optional(home->second) : std::nullopt);
  }
  const bool is_first = !parameters_.is_settled();
  parameters_.settle(call.name, call.subject, layout_->plan, std::move(homes), /*is_eager=*/false);
  return is_first && executor_->coordinator() != nullptr && has_read_weights;
}

void CompiledStages::report(std::vector<std::string> barriers, const std::string& weight_read) {
  if (!weight_read.empty()) {
    barriers.insert(barriers.begin(),
                    weight_read +
                        " reads a value that depends on a weight. Cost: tracing computes "
                        "the model up to there, with no overlap.");
  }
  plan_.value().barriers = std::move(barriers);
}

}  // namespace headrace::pipeline
