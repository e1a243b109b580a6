#include "headrace/pipeline/compiled/task.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <tuple>
#include <utility>

#include "headrace/comm/streams.h"
#include "headrace/compile/weight_casts.h"
#include "headrace/runtime/experts.h"
#include "headrace/shard/move.h"

namespace headrace::pipeline {

MicroBatch::MicroBatch(Chunk chunk, std::shared_ptr<const Variant> variant,
                       const std::vector<graph::NamedTensor>& state,
                       const graph::Tensors& constants)
    : Binding(variant->capture(), {state, chunk.arguments, constants}, chunk.seed),
      chunk_(std::move(chunk)),
      variant_(std::move(variant)),
      running_(variant_.get()),
      unused_(std::max(capture().outputs.size(), chunk_.arguments.size())) {}

const graph::Tensors& MicroBatch::sources_of(size_t stage) {
  if (brought_.empty()) brought_.resize(variant().stages().size(), graph::Tensors(sources_.size()));
  return brought_[stage];
}

void MicroBatch::bring_sources(size_t stage, size_t pass, Copies& copies) {
  for (const size_t source : variant().stages()[stage].program.section(pass).sources) {
    brought_.at(stage)[source] = copies.on(variant().device_of(source, stage), sources_[source]);
  }
}

void MicroBatch::bind_experts(const runtime::Buckets& buckets) {
  for (const size_t source : variant().experts())
    origins_[source] = sources_[source] =
        buckets.entries()[capture().sources[source].index].shard->local;
}

void MicroBatch::set_cotangent(size_t index, const at::Tensor& cotangent) {
  unused_[index] = !cotangent.defined();
  const dispatch::Bypass bypass;
  for (size_t i = 0; i < sources_.size(); ++i) {
    const graph::Source& source = capture().sources[i];
    if (source.kind != graph::Source::Kind::cotangent || source.index != index) continue;
    sources_[i] = compile::laid_out_as(cotangent, capture().graph.type(source.value));
  }
}

bool MicroBatch::drop_unused_outputs(const graph::Cut& cut) {
  const Variant* previous = std::exchange(running_, &variant_->without(unused_, cut));
  return running_ != previous;
}

void MicroBatch::check_sources() const {
  for (size_t i = 0; i < origins_.size(); ++i) {
    const graph::Source& source = capture().sources[i];
    if (!origins_[i].defined() || capture().graph.type(source.value).describes(origins_[i]))
      continue;
    fail("Pipeline: \"", source.name, "\" changed its shape or dtype between the forward and the ",
         "backward pass. Call backward() first.");
  }
}

static_assert(static_cast<size_t>(Pass::forward) == compile::kForward &&
              static_cast<size_t>(Pass::input_gradient) == compile::kInputGradient &&
              static_cast<size_t>(Pass::weight_gradient) == compile::kWeightGradient);

CompiledTask::CompiledTask(const graph::Capture& capture, const Variant::Stage& stage,
                           const graph::Tensors& sources, const compile::Context& context,
                           bool recompute, runtime::Buckets* buckets)
    : capture_(capture),
      stage_(stage),
      sources_(sources),
      context_(context),
      recompute_(recompute),
      buckets_(buckets) {
  if (buckets != nullptr) context_.replicas = this;
}

at::Tensor CompiledTask::gather(const compile::GatheredWeight& weight) {
  if (!buckets_->gathers(capture_.sources[weight.source].index)) {
    const at::Tensor& own = sources_[weight.source];
    if (!weight.view) return own;
    return context_.casts->get(graph::read_as(own, *weight.view), weight.type, *context_.arena);
  }
  at::Tensor whole = buckets_->next_weight();
  if (!weight.view) return whole;
  graph::TensorType view = *weight.view;
  view.dtype = weight.type.dtype;
  return compile::laid_out_as(graph::read_as(whole, view), weight.type, context_.arena);
}

compile::Accumulator& CompiledTask::accumulator(size_t source) {
  return buckets_->accumulator(capture_.sources[source].index);
}

void CompiledTask::note_term(size_t source) {
  if (capture_.sources[source].kind == graph::Source::Kind::state)
    buckets_->note_term(capture_.sources[source].index);
}

std::span<const int> CompiledTask::senders(Pass pass) const {
  return stage_.senders.at(static_cast<size_t>(pass));
}

std::span<const int> CompiledTask::receivers(Pass pass) const {
  return stage_.receivers.at(static_cast<size_t>(pass));
}

runtime::Messages CompiledTask::run(Pass pass, runtime::Messages received) {
  const dispatch::Bypass bypass;
  const shard::AgreedCollectives agreed(collectives_.at(static_cast<size_t>(pass)) = 0);
  const compile::Program& program = stage_.program;
  const compile::Section& section = program.section(static_cast<size_t>(pass));
  graph::Tensors inputs;
  for (const size_t source : section.sources) inputs.push_back(sources_[source]);
  for (comm::Message& message : received) {
    std::ranges::move(message.tensors, std::back_inserter(inputs));
  }

  const size_t buffers = std::min(program.lifetimes().buffers.size(), offsets_.size());
  context_.offsets = pass == Pass::forward ? offsets_.last(buffers) : offsets_.first(buffers);
  if (recompute_ && pass == Pass::forward) forward_inputs_ = inputs;
  if (recompute_ && pass == Pass::input_gradient) {
    program.run(compile::kForward, frame_, std::move(forward_inputs_), context_);
  }
  graph::Tensors outputs =
      program.run(static_cast<size_t>(pass), frame_, std::move(inputs), context_);
  if (recompute_ && pass == Pass::forward) frame_.clear();

  auto next = std::make_move_iterator(outputs.begin());
  runtime::Messages sent;
  for (const compile::Edge& edge : section.sends) {
    sent.push_back({.tensors = {next, next + std::ssize(edge.values)}});
    next += std::ssize(edge.values);
  }
  for (const graph::ValueId value : section.results) results_.emplace_back(value, *next++);
  return sent;
}

std::vector<const graph::Node*> CompiledTask::collective_nodes(Pass pass) const {
  std::vector<const graph::Node*> nodes;
  if (recompute_ && pass == Pass::input_gradient) nodes = stage_.collectives[compile::kForward];
  std::ranges::copy(stage_.collectives.at(static_cast<size_t>(pass)), std::back_inserter(nodes));
  return nodes;
}

std::vector<schedule::Collective> CompiledTask::collectives(const Action& action) const {
  using Kind = schedule::Collective::Kind;
  static const std::map<layout::Collective, Kind> kinds{
      {layout::Collective::all_gather, Kind::all_gather},
      {layout::Collective::reduce_scatter, Kind::reduce_scatter},
      {layout::Collective::all_reduce, Kind::all_reduce},
      {layout::Collective::all_to_all, Kind::all_to_all}};
  std::vector<schedule::Collective> all;
  for (const graph::Node* node : collective_nodes(action.pass)) {
    schedule::Collective& each = all.emplace_back(action, Kind::all_to_all);
    if (runtime::exchanges_tokens(node->op)) continue;
    each.kind = kinds.at(shard::move_of(node->arguments.back().constant).collective());
    each.axis = schedule::Collective::Axis::shards;
  }
  return all;
}

// Those with the replicas keep their places among them, or two ranks that have failed could each
// hold up a peer of the other's.
void CompiledTask::skip(Pass pass) {
  const dispatch::Bypass bypass;
  const std::vector<const graph::Node*> nodes = collective_nodes(pass);
  size_t& issued = collectives_.at(static_cast<size_t>(pass));
  const shard::AgreedCollectives agreed(issued);
  while (issued < nodes.size()) {
    if (buckets_ != nullptr) buckets_->skip_uses(issued);
    const graph::Node& node = *nodes[issued];
    if (runtime::exchanges_tokens(node.op)) {
      runtime::skip_exchange(node);
      continue;
    }
    const graph::TensorType& type = node.operand(0)->type;
    const at::Tensor zeros = dispatch::allocate(
        graph::TensorType::contiguous(type.sizes, type.dtype, comm::resolved(type.device.type())));
    std::ignore = shard::move_of(node.arguments.back().constant)
                      .run(zeros.zero_(), node.arguments[1].constant.toIntVector());
  }
}

void CompiledTask::deliver(graph::Environment& to) {
  for (auto& [value, tensor] : std::exchange(results_, {})) to.set(value, std::move(tensor));
}

}  // namespace headrace::pipeline
