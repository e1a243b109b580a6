#include "headrace/pipeline/eager/whole_loss.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "headrace/compile/binding.h"
#include "headrace/dispatch/compiled_node.h"
#include "headrace/dispatch/phantom.h"
#include "headrace/dispatch/random.h"
#include "headrace/graph/shapes.h"
#include "headrace/pipeline/loss.h"

namespace headrace::pipeline {
namespace {

using graph::Tensors;
using graph::TensorType;
using SourceKind = graph::Source::Kind;

const std::vector<graph::NamedTensor> kNoState;

struct KnownPartition {
  shard::Partitioning request;
  std::shared_ptr<const shard::Partition> partition;
};

class CheckedSeeding final : public dispatch::Seeding {
 public:
  CheckedSeeding(uint64_t seed, std::function<void(const Tensors&)> check)
      : Seeding(seed), check_(std::move(check)) {}

  void observe(const dispatch::Operator& op, dispatch::Stack& stack,
               dispatch::Proceed proceed) override {
    check_(graph::operands_of(stack));
    Seeding::observe(op, stack, proceed);
  }

 private:
  std::function<void(const Tensors&)> check_;
};

}  // namespace

std::vector<std::optional<RowDim>> row_dims_of(const comm::Message& output, int64_t rows) {
  std::vector<std::optional<RowDim>> dims;
  for (const Metadata::Item& item : Metadata::of(output).items) {
    const at::Tensor& tensor = output.tensors[dims.size()];
    const RowNote& note = item.rows;
    std::optional<RowDim>& dim = dims.emplace_back();
    const bool fits_rows =
        dispatch::is_plain(tensor) && tensor.dim() > 0 && tensor.size(0) % rows == 0;
    const bool has_rows = note.kind == RowNote::Kind::rows;
    if (rows == 1 && fits_rows && (has_rows || note.kind == RowNote::Kind::unlocated)) {
      // One row shows only in the shape.
      const bool is_second = tensor.dim() > 2 && tensor.size(0) > 1 && tensor.size(1) == 1;
      dim = is_second ? RowDim{.dim = 1} : RowDim{.inner = tensor.size(0)};
    } else if (has_rows && note.inner * note.count % rows == 0) {
      dim = {.dim = note.dim, .inner = note.inner * note.count / rows};
    } else if (note.kind >= RowNote::Kind::noise ||
               (fits_rows && tensor.size(0) == rows && rows > 1)) {
      refuse_mixing(concat("output ", dims.size() - 1, " does not follow the rows"));
    }
  }
  return dims;
}

WholeLoss::WholeLoss(Setting setting) : setting_(std::move(setting)) {
  const size_t replica = has_replicas() ? setting_.coordinator->replica() : 0;
  first_part_ = std::ranges::find(setting_.owners, replica) - setting_.owners.begin();
  own_parts_ = std::ranges::count(setting_.owners, replica);
  held_.resize(own_parts_);
  rows_ = axes_.of_counts(setting_.rows);
}

shard::SplitDim WholeLoss::split_of(size_t output) const {
  const RowDim& rows = row_dims_[output].value();
  return {.dim = rows.dim, .split = {.axis = rows_.axis, .inner = rows_.inner * rows.inner}};
}

TensorType WholeLoss::whole_type(size_t output) const {
  c10::DimVector sizes = types_[output].sizes;
  int64_t& size = sizes[row_dims_[output].value().dim];
  size = size / setting_.rows[first_part_] * rows_.period();
  return TensorType::contiguous(sizes, types_[output].dtype, types_[output].device);
}

Tensors WholeLoss::call_loss(const Tensors& arguments) const {
  const Metadata& metadata = Metadata::of({.note = note_});
  detail::Value value{.structure = metadata.structure};
  Tensors writable(arguments.begin(), arguments.begin() + std::ssize(types_));
  for (at::Tensor& output : writable)
    output = output.requires_grad() ? dispatch::writable_alias(output) : output;
  for (const Metadata::Place place : metadata.value)
    value.tensors.push_back(place ? writable[*place] : at::Tensor());
  return divide_by_count(setting_.chain.loss(
      std::move(value), {arguments.begin() + std::ssize(types_), arguments.end()}));
}

void WholeLoss::check_reads(const Tensors& tensors) const {
  for (const at::Tensor& tensor : tensors) setting_.registry.check_reads(tensor);
  if (setting_.access != nullptr) setting_.access->check_reads({tensors});
}

void WholeLoss::begin(const comm::Message& output) {
  note_ = output.note;
  row_dims_ = row_dims_of(output, setting_.rows[first_part_]);
  for (const at::Tensor& tensor : output.tensors) types_.push_back(TensorType::of(tensor));
  for (size_t i = 0; i < types_.size(); ++i) {
    arguments_.push_back(row_dims_[i] ? dispatch::make_phantom(whole_type(i))
                                      : output.tensors[i].contiguous().detach());
    arguments_.back().set_requires_grad(Metadata::of(output).items[i].requires_grad);
  }
  const std::vector<c10::Device>& devices = setting_.devices;
  for (const Input& target : setting_.targets) {
    const c10::Device device =
        devices.empty() || types_.empty() ? target.tensor.device() : types_[0].device;
    arguments_.push_back(dispatch::bring_to(target.tensor.contiguous(), device)
                             .detach()
                             .set_requires_grad(target.tensor.requires_grad()));
  }
  std::string& refusal = setting_.traces.refusal;
  try {
    if (refusal.empty()) trace();
  } catch (const CaptureError& error) {
    refusal = error.what();
  }
  if (!whole_ && setting_.are_apart)
    refuse_apart("Pipeline.step", "the loss needs one. " + refusal);
  if (whole_ && can_stream()) return;
  const bool has_cause = whole_ && !whole_->partition().obstacle.empty();
  barrier_ = (has_cause ? whole_->partition().obstacle : "the loss needs all the outputs") +
             ". Cost: all forward passes come before the first backward one.";
}

void WholeLoss::trace() {
  const graph::Subject subject{.run =
                                   [this](const Tensors& arguments) {
                                     return graph::Result{.outputs = call_loss(arguments)};
                                   },
                               .locate = setting_.locate};
  shard::Partitioning request{.replicas = setting_.owners.back() + 1,
                              .replica = setting_.owners[first_part_],
                              .rows = setting_.rows,
                              .owners = setting_.owners};
  std::vector<graph::NamedTensor> named;
  for (size_t i = 0; i < arguments_.size(); ++i) {
    const bool is_output = i < types_.size();
    named.push_back({is_output ? concat("output", i) : setting_.targets[i - types_.size()].name,
                     arguments_[i]});
    std::optional<int64_t>& dim = request.dims.emplace_back();
    if (!is_output) dim = setting_.targets[i - types_.size()].dim;
    if (is_output && row_dims_[i]) dim = row_dims_[i]->dim;
    request.inners.push_back(is_output && row_dims_[i] ? split_of(i).split.inner : 0);
    request.is_late.push_back(request.dims[i] && (is_output || setting_.are_apart));
  }
  const uint64_t seed = seed_of_part(setting_.seed, 0);
  const auto run = [&](const graph::Tracing& tracing) {
    return graph::trace(subject, named, tracing);
  };
  traced_ = setting_.traces.tracer.trace(
      {.state = kNoState,
       .arguments = arguments_,
       .tracing = {.goal = graph::Goal::loss,
                   .seed = seed,
                   .first_stream = Metadata::of({.note = note_}).next_stream,
                   .counts_targets = true},
       .trace = run});
  check_reads(traced_->constants);
  const graph::Inputs inputs{
      .state = kNoState, .arguments = arguments_, .constants = traced_->constants};
  const auto input = [&](const graph::Source& source) { return inputs[source]; };
  auto known = std::static_pointer_cast<KnownPartition>(traced_->known->compiled);
  if (!known || known->request != request || !known->partition->conditions.empty()) {
    auto partition = std::make_shared<const shard::Partition>(
        shard::partition(traced_->capture(), request, input, seed));
    traced_->known->compiled = known =
        std::make_shared<KnownPartition>(std::move(request), std::move(partition));
  }
  if (setting_.are_apart) check_apart("Pipeline.step", *known->partition);
  whole_.emplace(known->partition, inputs, setting_.seed,
                 has_replicas() ? setting_.coordinator : nullptr, setting_.are_apart);
  whole_->set_cotangents({filled(whole_->capture().outputs[0].ref.type, setting_.scale)});
}

// As that of a plain sum is.
bool WholeLoss::is_known_ahead(const graph::Term& term) const {
  const shard::Partition& partition = whole_->partition();
  const auto& results = partition.rounds[0].results;
  if (!row_dims_[term.source] ||
      std::ranges::count(results, term.ref.value, &shard::PartResult::value) > 0)
    return false;
  const std::vector<bool> feeds = partition.capture.graph.ancestors({&term.ref.value, 1});
  return std::none_of(feeds.begin(), feeds.begin() + std::ssize(types_), std::identity()) &&
         std::ranges::none_of(results, [&](const auto& each) -> bool { return feeds[each.value]; });
}

bool WholeLoss::can_stream() const {
  const shard::Partition& partition = whole_->partition();
  if (!partition.is_split || partition.rounds.size() > 1 || partition.joins_rows) return false;
  const auto is_output = [&](graph::ValueId value) { return std::cmp_less(value, types_.size()); };
  const auto is_known_in_time = [&](const graph::Term& term) {
    const auto& results = partition.rounds[0].results;
    const auto result = std::ranges::find(results, term.ref.value, &shard::PartResult::value);
    shard::Axes axes;
    return term.source >= types_.size() || is_known_ahead(term) ||
           (result != results.end() && result->layout.kind == shard::RowLayout::Kind::split &&
            row_dims_[term.source] &&
            std::ranges::count(partition.terms, term.ref.value,
                               [](const auto& each) { return each.ref.value; }) == 1 &&
            shard::split_dim(term.ref.type, result->layout.split, axes).dim ==
                row_dims_[term.source]->dim);
  };
  return std::ranges::none_of(partition.capture.kept, is_output) &&
         std::ranges::all_of(partition.terms, is_known_in_time);
}

// Adds to the micro-batch's cotangents, and returns the graph's outputs. With an `output`, they
// leave out those of its gradients.
Tensors WholeLoss::run_part(size_t index, size_t microbatch, const comm::Message* output,
                            Tensors& cotangents) {
  const shard::Partition& partition = whole_->partition();
  const shard::Round& round = partition.rounds[index];
  const size_t part = partition.is_split ? first_part_ + microbatch : round.graph_of.begin()->first;
  const graph::Capture& capture = round.graphs[round.graph_of.at(part)];
  const auto input = [&](graph::ValueId value) {
    const graph::Source& source = capture.source_of(value);
    if (source.kind == SourceKind::constant) return traced_->constants[source.index];
    const shard::PartInput& own = round.inputs[source.index];
    if (output == nullptr || std::cmp_greater_equal(own.value, types_.size()) ||
        !row_dims_[own.value])
      return whole_->input(own, part);
    return compile::laid_out_as(output->tensors[own.value], capture.graph.type(value));
  };
  const dispatch::Bypass bypass;
  compile::GatheringEvaluator values(capture.graph, input,
                                     seed_of_part(setting_.seed, partition.is_split ? part : 0));
  const auto add = [&](size_t argument, const at::Tensor& term) {
    at::Tensor& sum = cotangents[argument];
    const at::Tensor own = term.to(arguments_[argument].scalar_type());
    sum = sum.defined() ? sum.add(own) : own;
  };
  for (const graph::Term& term : capture.gradients) {
    const graph::Source& source = capture.sources[term.source];
    if (source.kind == SourceKind::constant) {
      setting_.gradients.add(traced_->constants[source.index], runtime::Gradients::kNoStage, 0,
                             values.evaluate(term.ref));
    } else {
      add(round.inputs[source.index].value, values.evaluate(term.ref));
    }
  }
  for (const graph::Node& node : capture.graph.nodes) {
    if (!node.has_effect) continue;
    for (const graph::ValueId value : node.inputs()) values.evaluate(capture.graph.ref(value));
    graph::run_node(capture.graph, node, values, 0);
  }
  Tensors results;
  for (const graph::Output& result : capture.outputs)
    results.push_back(values.evaluate(result.ref));
  for (const graph::Term& term : partition.terms) {
    if (output == nullptr || term.source >= types_.size()) continue;
    const auto result = std::ranges::find(round.results, term.ref.value, &shard::PartResult::value);
    if (result == round.results.end()) {
      add(term.source, shard::part_of(whole_->evaluate(term.ref), split_of(term.source), part));
      continue;
    }
    const shard::Split split = result->layout.split;
    const TensorType type = shard::local_type(term.ref.type, split,
                                              shard::split_dim(term.ref.type, split, axes_), part);
    add(term.source,
        graph::read_as(std::exchange(results[result - round.results.begin()], {}), type));
  }
  return results;
}

std::optional<Tensors> WholeLoss::take(size_t microbatch, const comm::Message& output) {
  if (!note_) {
    if (microbatch != 0) refuse_mixing("the schedule runs a later micro-batch first");
    begin(output);
  }
  const int64_t rows = setting_.rows[first_part_ + microbatch];
  bool fits = output.tensors.size() == types_.size();
  for (size_t i = 0; fits && i < types_.size(); ++i) {
    c10::DimVector sizes = types_[i].sizes;
    if (row_dims_[i])
      sizes[row_dims_[i]->dim] = sizes[row_dims_[i]->dim] / setting_.rows[first_part_] * rows;
    fits = output.tensors[i].sizes() == c10::IntArrayRef(sizes);
  }
  if (!fits) refuse_mixing("the outputs' shapes depend on the micro-batch");
  if (!barrier_.empty()) {
    held_[microbatch] = output.tensors;
    return std::nullopt;
  }
  Tensors cotangents(arguments_.size());
  held_[microbatch] = run_part(0, microbatch, &output, cotangents);
  for (size_t i = types_.size(); i < cotangents.size(); ++i) {
    if (cotangents[i].defined())
      setting_.gradients.add(setting_.targets[i - types_.size()].tensor,
                             runtime::Gradients::kNoStage, 0, cotangents[i]);
  }
  cotangents.resize(types_.size());
  return cotangents;
}

std::vector<std::string> WholeLoss::sync_points() const {
  if (!has_replicas()) return {};
  std::vector<std::string> topics;
  if (!barrier_.empty() && !setting_.are_apart) topics.emplace_back(kJoiningRows);
  if (whole_ && whole_->partition().is_split)
    topics.resize(topics.size() + whole_->partition().rounds.size(), std::string(kJoiningResults));
  return topics;
}

// Other replicas' rows stay zeros if they are apart.
void WholeLoss::join_outputs() {
  const dispatch::Bypass bypass;
  runtime::Coordinator::SyncPoint point{.topic = kJoiningRows};
  std::vector<int64_t> dims(types_.size(), -1);
  for (size_t i = 0; i < types_.size(); ++i) {
    if (!row_dims_[i]) continue;
    dims[i] = row_dims_[i]->dim;
    for (size_t own = 0; own < own_parts_; ++own)
      point.to_replicas.tensors.push_back(held_[own][i]);
  }
  point.facts = {
      {runtime::Fact::About::replicas, "the batch dimension of each output", join(dims)}};
  const bool meets = has_replicas() && !setting_.are_apart;
  runtime::Messages gathered(setting_.owners.back() + 1);
  gathered[setting_.owners[first_part_]] = point.to_replicas;
  if (meets) gathered = setting_.coordinator->sync(std::move(point)).replicas;
  std::vector<size_t> next(gathered.size());
  for (size_t i = 0; i < types_.size(); ++i) {
    if (!row_dims_[i]) continue;
    const at::Tensor whole = dispatch::allocate(whole_type(i)).zero_();
    for (size_t part = 0; part < setting_.owners.size(); ++part) {
      const size_t owner = setting_.owners[part];
      if (!gathered[owner].tensors.empty())
        shard::set_part(whole, split_of(i), part, gathered[owner].tensors.at(next[owner]++));
    }
    arguments_[i] = whole.detach().set_requires_grad(arguments_[i].requires_grad());
    if (whole_) whole_->sources()[i] = whole;
  }
}

// Each replica has all of the term, and their gradients are added up later.
void WholeLoss::add_term(size_t argument, const at::Tensor& term,
                         std::vector<Tensors>& cotangents) {
  const dispatch::Bypass bypass;
  const double share = 1 / static_cast<double>(setting_.owners.back() + 1);
  if (argument >= types_.size()) {
    setting_.gradients.add(setting_.targets[argument - types_.size()].tensor,
                           runtime::Gradients::kNoStage, 0, term.mul(share));
    return;
  }
  for (size_t own = 0; own < (row_dims_[argument] ? own_parts_ : 1); ++own) {
    const at::Tensor part = row_dims_[argument]
                                ? shard::part_of(term, split_of(argument), first_part_ + own)
                                : term.mul(share);
    at::Tensor& sum = cotangents[own][argument];
    sum = sum.defined() ? sum.add(part) : part.to(types_[argument].dtype);
  }
}

at::Tensor WholeLoss::run_untraced(std::vector<Tensors>& cotangents) {
  CheckedSeeding seeding(seed_of_part(setting_.seed, 0),
                         [this](const Tensors& operands) { check_reads(operands); });
  seeding.begin_forward(Metadata::of({.note = note_}).next_stream);
  at::Tensor loss;
  {
    const dispatch::Interception interception(seeding);
    loss = call_loss(arguments_)[0];
  }
  const double share = 1 / static_cast<double>(setting_.owners.back() + 1);
  const Tensors terms = dispatch::Tape({loss}, arguments_)
                            .backward({filled(TensorType::of(loss), setting_.scale)},
                                      [&](const at::Tensor& weight, const at::Tensor& term) {
                                        setting_.gradients.add(weight, runtime::Gradients::kNoStage,
                                                               0, term.mul(share));
                                      });
  for (size_t i = 0; i < terms.size(); ++i) {
    if (terms[i].defined()) add_term(i, terms[i], cotangents);
  }
  return loss.detach();
}

void WholeLoss::run_round(size_t index, std::vector<Tensors>& cotangents) {
  const auto replicas = static_cast<double>(setting_.owners.back() + 1);
  held_.resize(whole_->partition().is_split ? own_parts_ : 1);
  for (size_t own = 0; own < held_.size(); ++own) {
    Tensors terms(arguments_.size());
    held_[own] = run_part(index, own, nullptr, terms);
    // These are this replica's shares. One of an output's rows counts whole, though.
    for (size_t i = 0; i < terms.size(); ++i) {
      if (terms[i].defined()) add_term(i, terms[i].mul(replicas), cotangents);
    }
  }
}

at::Tensor WholeLoss::finish(std::vector<Tensors>& cotangents) {
  const bool has_waited = !barrier_.empty();
  if (has_waited) {
    cotangents.assign(own_parts_, Tensors(types_.size()));
    join_outputs();
  }
  if (!whole_) return run_untraced(cotangents);
  const shard::Partition& partition = whole_->partition();
  const auto replicas = static_cast<double>(setting_.owners.back() + 1);
  for (size_t round = 0; round < partition.rounds.size(); ++round) {
    if (has_waited) run_round(round, cotangents);
    whole_->join(round, held_);
  }
  whole_->run_effects();
  const graph::Capture& capture = partition.capture;
  for (const graph::Term& term : partition.terms) {
    if (capture.sources[term.source].kind == SourceKind::constant) {
      setting_.gradients.add(whole_->origins()[term.source], runtime::Gradients::kNoStage, 0,
                             whole_->evaluate(term.ref).div(replicas));
    } else if (has_waited || term.source >= types_.size()) {
      add_term(term.source, whole_->evaluate(term.ref), cotangents);
    }
  }
  for (const graph::Survivor& survivor : traced_->survivors)
    survivor.fill(whole_->buffer_of(survivor.value));
  const at::Tensor loss = whole_->evaluate(capture.outputs[0].ref).clone();
  std::vector<compile::Write> writes;
  for (const graph::Update& update : capture.updates) {
    if (update.source >= types_.size())
      writes.push_back({whole_->origins()[update.source], whole_->evaluate(update.ref)});
  }
  compile::apply_updates(writes);
  return loss;
}

}  // namespace headrace::pipeline
