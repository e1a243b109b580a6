#include "headrace/pipeline/compiled/whole_batch.h"

#include <algorithm>
#include <utility>

#include "headrace/graph/signature.h"
#include "headrace/pipeline/compiled/sharing.h"
#include "headrace/pipeline/partition_run.h"

namespace headrace::pipeline {
namespace {

using SourceKind = graph::Source::Kind;

// Shards of a stage have other operators, and must still go through the same rounds.
// Replicas may take different paths only if none needs the others' rows or sums.
runtime::Facts facts_of_whole(const compile::Traced& traced, const shard::Partition& partition,
                              const std::optional<JointInputs>& joint) {
  runtime::Facts facts = facts_of({&traced, 1});
  if (joint) {
    std::string shared = facts[0].value;
    const bool needs_all = !joint->are_apart && (!partition.is_split || partition.joins_rows ||
                                                 partition.rounds.size() > 1);
    for (size_t i = 0; needs_all && i < partition.capture.graph.nodes.size(); ++i) {
      const graph::Node& node = partition.capture.graph.nodes[i];
      shared += node.name();
      shared += std::to_string(graph::number_of(partition.capture.graph, node).value_or(0));
    }
    facts.push_back({runtime::Fact::About::replicas, "the way in which the model mixes the rows",
                     concat(counted(partition.rounds.size(), "round"), " with the checksum ",
                            needs_all ? std::hash<std::string>()(shared) : 0)});
  }
  facts.push_back({runtime::Fact::About::batch, "the number of micro-batches and of rounds",
                   concat(partition.owners.size(), " and ", partition.rounds.size())});
  facts.push_back({runtime::Fact::About::shards,
                   "how the micro-batches divide the collectives (an activation with an empty "
                   "shard needs microbatches=1)",
                   partition.collectives});
  return facts;
}

}  // namespace

WholeBatch::WholeBatch(const Setup& setup, const Call& call, Chunk whole, compile::Traced traced,
                       Partitioned partitioned, std::optional<JointInputs> joint)
    : CompiledBatch(setup, {std::move(whole)},
                    setup.executor->coordinator() != nullptr
                        ? facts_of_whole(traced, *partitioned.partition, joint)
                        : runtime::Facts()),
      state_(call.subject.state),
      joint_(std::move(joint)),
      traced_(std::move(traced)),
      partitioned_(std::move(partitioned)),
      whole_(partitioned_.partition,
             {.state = state_, .arguments = chunks()[0].arguments, .constants = traced_.constants},
             chunks()[0].seed, joint_ ? coordinator() : nullptr, joint_ && joint_->are_apart) {
  for (const Input& input : call.inputs) own_inputs_.push_back(input.tensor);
  for (size_t round = 0; round < partitioned_.variants.size(); ++round) {
    std::vector<const Variant*> variants;
    for (const auto& [part, graph] : whole_.partition().rounds[round].graph_of)
      variants.push_back(partitioned_.variants[round][graph].get());
    predict_peaks(variants);
  }
  const graph::Capture& capture = whole_.capture();
  if (capture.updates.empty()) return;
  compile::check_unshared(call.name, capture, named_arguments(call, own_inputs_), state_,
                          traced_.constants);
  // A backward pass may come after the writes.
  for (const graph::Update& update : capture.updates)
    whole_.sources()[update.source] = dispatch::snapshot(whole_.origins()[update.source]);
}

void WholeBatch::bind_round(size_t index) {
  const shard::Round& round = whole_.partition().rounds[index];
  const graph::Capture& capture = whole_.capture();
  microbatches_.clear();
  for (const auto& [part, graph] : round.graph_of) {
    Chunk chunk{.seed = seed_of_part(chunks()[0].seed, whole_.partition().is_split ? part : 0)};
    chunk.arguments.reserve(round.inputs.size());
    for (const shard::PartInput& input : round.inputs)
      chunk.arguments.push_back(input.is_gradient ? at::Tensor() : whole_.input(input, part));
    MicroBatch& microbatch = microbatches_.emplace_back(
        std::move(chunk), partitioned_.variants[index][graph], state_, traced_.constants);
    for (const graph::Update& update : capture.updates) {
      for (size_t i = 0; i < microbatch.origins().size(); ++i) {
        if (microbatch.origins()[i].is_same(whole_.origins()[update.source]))
          microbatch.sources()[i] = whole_.sources()[update.source];
      }
    }
  }
}

// Returns whether the variants have changed, for outputs that are unused.
bool WholeBatch::set_gradient_inputs(size_t index) {
  const shard::Round& round = whole_.partition().rounds[index];
  bool has_changed = false;
  auto microbatch = microbatches_.begin();
  for (const auto& [part, graph] : round.graph_of) {
    for (size_t i = 0; i < round.inputs.size(); ++i) {
      if (round.inputs[i].is_gradient)
        microbatch->set_cotangent(i, whole_.input(round.inputs[i], part));
    }
    has_changed |= microbatch++->drop_unused_outputs(layout().cut);
  }
  return has_changed;
}

void WholeBatch::run_round(size_t index, runtime::Passes passes, runtime::Gradients* gradients) {
  run(microbatches_, passes, gradients);
  const std::vector<shard::PartResult>& results = whole_.partition().rounds[index].results;
  std::vector<graph::Tensors> outputs;
  for (MicroBatch& microbatch : microbatches_) {
    graph::Tensors& own = outputs.emplace_back();
    for (const graph::Output& output : microbatch.capture().outputs) {
      const bool is_due = passes == runtime::Passes::both ||
                          results[own.size()].is_backward == (passes == runtime::Passes::backward);
      own.push_back(is_due ? microbatch.evaluate(output.ref) : at::Tensor());
    }
    microbatch.values().clear();
  }
  whole_.join(index, outputs);
}

void WholeBatch::finish_forward() {
  const graph::Capture& capture = whole_.capture();
  whole_.run_effects();
  for (const graph::Update& update : capture.updates) {
    const graph::Source& source = capture.sources[update.source];
    if (whole_.is_absent(update.ref.value)) {
      fail<CaptureError>("Pipeline: the model's backward pass writes to \"", source.name,
                         "\". Give the pipeline a loss_fn, and call step.");
    }
    const at::Tensor contents = whole_.evaluate(update.ref);
    if (source.kind != SourceKind::argument) {
      writes_.push_back({.target = whole_.origins()[update.source], .contents = contents});
    } else {
      writes_.push_back({.target = own_inputs_[source.index],
                         .contents = joint_ ? joint_->own_rows(source.index, contents) : contents});
    }
  }
}

void WholeBatch::fill_survivors(bool has_backward) {
  for (const graph::Survivor& survivor : traced_.survivors) {
    const graph::Node* producer = whole_.capture().graph.producer(survivor.value);
    const bool is_backward = whole_.partition().is_gradient[survivor.value] ||
                             (producer != nullptr && producer->backward);
    if (has_backward || !is_backward) survivor.fill(whole_.buffer_of(survivor.value));
  }
}

Loss WholeBatch::step(double scale, runtime::Gradients& gradients) {
  const graph::Ref& loss = whole_.capture().outputs.at(0).ref;
  whole_.set_cotangents({filled(loss.type, scale)});
  const size_t rounds = whole_.partition().rounds.size();
  for (size_t round = 0; round < rounds; ++round) {
    bind_round(round);
    set_gradient_inputs(round);
    run_round(round, runtime::Passes::both, &gradients);
  }
  finish_forward();
  fill_survivors(/*has_backward=*/true);
  for (const graph::Term& term : whole_.partition().terms) whole_.evaluate(term.ref);
  const dispatch::Bypass bypass;
  return {.value = whole_.evaluate(loss).clone()};
}

void WholeBatch::add_own_terms(runtime::Gradients& gradients,
                               const runtime::Parameters* parameters) {
  for (const graph::Term& term : whole_.partition().terms) {
    const graph::Source& source = whole_.capture().sources[term.source];
    if (whole_.is_absent(term.ref.value) ||
        (source.kind == SourceKind::state && parameters != nullptr &&
         !parameters->holds(source.name)))
      continue;
    gradients.add(whole_.origins()[term.source], runtime::Gradients::kNoStage, 0,
                  whole_.evaluate(term.ref));
  }
}

Gathered WholeBatch::forward() {
  const std::vector<shard::Round>& rounds = whole_.partition().rounds;
  const auto is_forward = [](const shard::PartResult& result) { return !result.is_backward; };
  size_t needed = rounds.size();
  while (needed > 1 && std::ranges::none_of(rounds[needed - 1].results, is_forward)) --needed;
  for (size_t round = 0; round < needed; ++round) {
    bind_round(round);
    run_round(round, runtime::Passes::forward, nullptr);
  }
  finish_forward();
  fill_survivors(/*has_backward=*/false);
  // The caller may write to an output, and a backward pass must not see that.
  const auto is_fresh = [&](graph::ValueId value) {
    const auto is_joined = [&](const shard::PartResult& result) {
      return result.value == value && result.layout.kind == shard::RowLayout::Kind::split;
    };
    const auto& outputs = whole_.capture().outputs;
    return rounds.size() == 1 && !whole_.partition().joins_rows &&
           std::ranges::any_of(rounds[0].results, is_joined) &&
           std::ranges::count(outputs, value,
                              [](const graph::Output& each) { return each.ref.value; }) == 1;
  };
  Outputs outputs{.rows = chunks()[0].rows, .structure = traced_.structure};
  for (const graph::Output& output : whole_.capture().outputs) {
    at::Tensor tensor = whole_.evaluate(output.ref);
    if (!is_fresh(output.ref.value)) tensor = dispatch::snapshot(tensor);
    outputs.tensors.push_back(
        {.tensor = dispatch::tensor_over(tensor.storage(), graph::TensorType::of(tensor)),
         .requires_grad = output.requires_grad});
  }
  return {.microbatches = {std::move(outputs)}, .is_fresh = true};
}

graph::Tensors WholeBatch::differentiable_inputs() {
  graph::Tensors inputs;
  for (size_t i = 0; i < whole_.origins().size(); ++i) {
    const at::Tensor& origin = whole_.origins()[i];
    if (origin.defined() && (origin.requires_grad() || origin.is_same(whole_.sources()[i])))
      inputs.push_back(origin);
  }
  return inputs;
}

// It runs the forward pass again if an output is unused, after retain_graph=True, or if the
// micro-batches wait for each other.
void WholeBatch::backward(const graph::Tensors& cotangents, runtime::Gradients& gradients) {
  graph::Tensors by_output;
  auto next = cotangents.begin();
  for (const graph::Output& output : whole_.capture().outputs)
    by_output.push_back(output.requires_grad ? *next++ : at::Tensor());
  for (const MicroBatch& microbatch : microbatches_) microbatch.check_sources();
  whole_.set_cotangents(by_output);
  const std::vector<shard::Round>& rounds = whole_.partition().rounds;
  for (size_t round = 0; round < rounds.size(); ++round) {
    const bool is_last = round + 1 == rounds.size();
    if (!is_last && std::ranges::none_of(rounds[round].results, &shard::PartResult::is_backward))
      continue;
    if (rounds.size() > 1) bind_round(round);
    const bool resumes = !set_gradient_inputs(round) && rounds.size() == 1 && can_resume();
    run_round(round, resumes ? runtime::Passes::backward : runtime::Passes::both, &gradients);
  }
  whole_.run_effects();
  add_own_terms(gradients, nullptr);
  fill_survivors(/*has_backward=*/true);
}

std::vector<graph::NamedTensor> WholeBatch::commit() {
  compile::apply_updates(std::exchange(writes_, {}));
  std::vector<graph::NamedTensor> written;
  for (const graph::Update& update : whole_.capture().updates) {
    const graph::Source& source = whole_.capture().sources[update.source];
    if (joint_ && source.kind == SourceKind::state && !source.is_parameter)
      written.push_back(state_[source.index]);
  }
  return written;
}

void WholeBatch::rewind() {
  std::vector<compile::Write> writes;
  for (const graph::Update& update : whole_.capture().updates) {
    if (whole_.capture().sources[update.source].kind != SourceKind::argument)
      writes.push_back(
          {.target = whole_.origins()[update.source], .contents = whole_.sources()[update.source]});
  }
  compile::apply_updates(writes);
}

size_t WholeBatch::microbatches() const { return whole_.partition().rounds.back().graph_of.size(); }

bool WholeBatch::is_random() const { return whole_.partition().is_random; }

bool WholeBatch::uses_half_precision() const { return has_half_precision(whole_.capture().graph); }

dispatch::Seeding WholeBatch::seeding(uint64_t seed) const {
  return dispatch::Seeding(seed_of_part(seed, 0), divide_draws(whole_.partition().draws, seed));
}

}  // namespace headrace::pipeline
