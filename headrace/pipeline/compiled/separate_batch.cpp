#include "headrace/pipeline/compiled/separate_batch.h"

#include <algorithm>
#include <utility>

#include "headrace/pipeline/compiled/sharing.h"

namespace headrace::pipeline {
namespace {

// For each value, whether it is computed from an argument that is split.
std::vector<bool> follow_batch(const std::vector<bool>& is_split, const graph::Capture& capture) {
  std::vector<graph::ValueId> roots;
  for (const graph::Source& source : capture.sources) {
    if (source.kind == graph::Source::Kind::argument && is_split[source.index])
      roots.push_back(source.value);
  }
  return capture.graph.descendants(roots);
}

}  // namespace

SeparateBatch::SeparateBatch(const Setup& setup, const Call& call, std::vector<Chunk> chunks,
                             std::vector<compile::Traced> traces,
                             const std::vector<std::shared_ptr<const Variant>>& variants)
    : CompiledBatch(setup, std::move(chunks),
                    setup.executor->coordinator() != nullptr ? facts_of(traces) : runtime::Facts()),
      traces_(std::move(traces)) {
  for (size_t i = 0; i < variants.size(); ++i) {
    const Chunk& chunk = this->chunks()[i];
    microbatches_.emplace_back(chunk, variants[i], call.subject.state, traces_[i].constants);
    if (variants[i]->capture().updates.empty()) continue;
    const Call& own = chunk.call != nullptr ? *chunk.call : call;
    compile::check_unshared(call.name, variants[i]->capture(), named_arguments(own, chunk.views),
                            call.subject.state, traces_[i].constants);
  }
  for (const Input& input : call.inputs) is_split_.push_back(input.dim.has_value());
  prepare_updates(microbatches_);
  std::vector<const Variant*> each;
  each.reserve(variants.size());
  for (const auto& variant : variants) each.push_back(variant.get());
  predict_peaks(each);
}

// With the counts that depend on a weight only if the stages `have_run`.
std::vector<LossShare> SeparateBatch::shares(bool have_run) {
  std::vector<LossShare> shares;
  for (MicroBatch& microbatch : microbatches_) {
    const graph::Capture& capture = microbatch.capture();
    LossShare& share = shares.emplace_back(LossShare{.rows = microbatch.chunk().rows});
    if (have_run) share.value = microbatch.evaluate(capture.outputs[0].ref);
    if (capture.outputs.size() == 1) continue;
    const graph::Ref& count = capture.outputs[1].ref;
    const bool is_known = have_run || !capture.graph.values[count.value].depends_on_weights;
    share.count = is_known ? microbatch.evaluate(count).item<double>() : share.size();
  }
  return shares;
}

// Returns what it divided them by: the batch's size, as far as that is known.
double SeparateBatch::set_loss_cotangents(double scale) {
  const std::vector<LossShare> known = shares(false);
  double divisor = 1;
  if (reduction() == Reduction::mean)
    divisor = coordinator() ? coordinator()->sum_over_replicas({total_size(known)})[0]
                            : total_size(known);
  for (size_t i = 0; i < known.size(); ++i) {
    const double weight = divisor == 0 ? 0 : scale * known[i].weight(reduction()) / divisor;
    microbatches_[i].set_cotangent(0,
                                   filled(microbatches_[i].capture().outputs[0].ref.type, weight));
  }
  return divisor;
}

void SeparateBatch::fill_survivors(bool has_backward) {
  for (size_t i = 0; i < traces_.size(); ++i) {
    const graph::Graph& graph = microbatches_[i].capture().graph;
    for (const graph::Survivor& survivor : traces_[i].survivors) {
      const graph::Node* producer = graph.producer(survivor.value);
      const bool is_forward = producer != nullptr
                                  ? !producer->backward
                                  : microbatches_[i].capture().source_of(survivor.value).kind !=
                                        graph::Source::Kind::cotangent;
      if (has_backward || is_forward)
        survivor.fill(microbatches_[i].evaluate(graph.ref(survivor.value)));
    }
  }
}

Loss SeparateBatch::step(double scale, runtime::Gradients& gradients) {
  const double divisor = set_loss_cotangents(scale);
  run(microbatches_, runtime::Passes::both, &gradients);
  Loss loss = loss_of(shares(true), divisor);
  writes_ = collect_updates(microbatches_, settings().deferred_batch_norm);
  fill_survivors(/*has_backward=*/true);
  return loss;
}

Gathered SeparateBatch::forward() {
  run(microbatches_, runtime::Passes::forward, nullptr);
  Gathered gathered;
  const std::vector<bool> follows = follow_batch(is_split_, microbatches_[0].capture());
  for (MicroBatch& microbatch : microbatches_) {
    const graph::Capture& capture = microbatch.capture();
    Outputs& outputs = gathered.microbatches.emplace_back(
        Outputs{.rows = microbatch.chunk().rows,
                .structure = traces_[gathered.microbatches.size()].structure});
    for (const graph::Output& output : capture.outputs) {
      const at::Tensor tensor = microbatch.evaluate(output.ref);
      outputs.tensors.push_back(
          {.tensor = dispatch::tensor_over(tensor.storage(), graph::TensorType::of(tensor)),
           .requires_grad = output.requires_grad});
    }
  }
  for (const graph::Output& output : microbatches_[0].capture().outputs) {
    gathered.follows_batch.push_back(follows[output.ref.value]);
  }
  writes_ = collect_updates(microbatches_, settings().deferred_batch_norm);
  fill_survivors(/*has_backward=*/false);
  return gathered;
}

graph::Tensors SeparateBatch::differentiable_inputs() {
  graph::Tensors inputs;
  for (MicroBatch& microbatch : microbatches_) {
    for (size_t i = 0; i < microbatch.origins().size(); ++i) {
      const at::Tensor& origin = microbatch.origins()[i];
      if (!origin.defined()) continue;
      const bool is_copied = !origin.is_same(microbatch.sources()[i]);
      if (origin.requires_grad() || !is_copied) inputs.push_back(origin);
    }
  }
  return inputs;
}

// It runs the forward pass again if an output is unused, or after retain_graph=True.
void SeparateBatch::backward(const graph::Tensors& cotangents, runtime::Gradients& gradients) {
  bool resumes = can_resume();
  auto next = cotangents.begin();
  for (MicroBatch& microbatch : microbatches_) {
    const std::vector<graph::Output>& outputs = microbatch.capture().outputs;
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (outputs[i].requires_grad) microbatch.set_cotangent(i, *next++);
    }
    microbatch.check_sources();
    if (microbatch.drop_unused_outputs(layout().cut)) resumes = false;
  }
  run(microbatches_, resumes ? runtime::Passes::backward : runtime::Passes::both, &gradients);
  fill_survivors(/*has_backward=*/true);
}

std::vector<graph::NamedTensor> SeparateBatch::commit() {
  compile::apply_updates(std::exchange(writes_, {}));
  return executor().replicas() > 1 ? updated_state(microbatches_)
                                   : std::vector<graph::NamedTensor>();
}

void SeparateBatch::rewind() { compile::apply_updates(undoing_updates(microbatches_)); }

bool SeparateBatch::keeps_tensors() const {
  return std::ranges::any_of(traces_,
                             [](const compile::Traced& each) { return !each.survivors.empty(); });
}

bool SeparateBatch::is_random() const {
  return std::ranges::any_of(microbatches_, &Variant::is_random, &MicroBatch::variant);
}

bool SeparateBatch::uses_half_precision() const {
  return has_half_precision(microbatches_[0].capture().graph);
}

}  // namespace headrace::pipeline
