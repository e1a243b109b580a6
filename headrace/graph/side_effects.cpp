#include "headrace/graph/side_effects.h"

#include <algorithm>
#include <utility>

namespace headrace::graph {
namespace {

bool same_memory(const at::Tensor& left, const at::Tensor& right) {
  // Not is_alias_of, which looks at the data.
  return left.storage().unsafeGetStorageImpl() == right.storage().unsafeGetStorageImpl() &&
         TensorType::of(left) == TensorType::of(right);
}

}  // namespace

StateKeeper::StateKeeper(const std::vector<NamedTensor>& state) : state_(state) {
  for (const NamedTensor& entry : state) {
    if (!dispatch::is_plain(entry.tensor) || entry.tensor.is_inference()) continue;
    entries_.push_back({.state = &entry,
                        .data = entry.tensor.variable_data(),
                        .was_leaf = entry.tensor.is_leaf()});
  }
}

StateKeeper::~StateKeeper() {
  for (const Entry& entry : entries_) {
    const at::Tensor& tensor = entry.state->tensor;
    if (!same_memory(tensor, entry.data)) tensor.set_data(entry.data);
    if (entry.was_leaf && !tensor.is_leaf() && !tensor.is_view()) tensor.detach_();
  }
}

void StateKeeper::record_replacements(const Result& result, Memory& memory) const {
  std::vector<std::pair<at::Tensor, at::Tensor>> copies;
  const auto add = [&](const std::string& name, const at::Tensor& old, const at::Tensor& next) {
    if (next.sizes() != old.sizes() || next.dtype() != old.dtype()) {
      fail<CaptureError>("it changes \"", name, "\" from ", TensorType::of(old), " to ",
                         TensorType::of(next), ". Do that before the step.");
    }
    const at::Tensor data = next.variable_data();
    // After `previous = current; current = ...`, one copy would overwrite what another reads.
    copies.emplace_back(old.variable_data(), memory.region_of(data).source ? data.clone() : data);
  };
  for (const Entry& entry : entries_) {
    if (!same_memory(entry.state->tensor, entry.data)) {
      add(entry.state->name, entry.data, entry.state->tensor);
    }
  }
  for (const auto& [index, next] : result.replaced) {
    add(state_.at(index).name, state_[index].tensor, next);
  }
  for (const auto& [target, contents] : copies) {
    memory.meet(target);
    target.copy_(contents);
  }
}

void classify_updates(Capture& capture) {
  if (capture.updates.empty()) return;
  const Graph& graph = capture.graph;
  std::vector<ValueId> results;
  std::vector<ValueId> guarded;
  results.reserve(capture.outputs.size() + capture.gradients.size());
  guarded.reserve(capture.guards.size());
  for (const Output& output : capture.outputs) results.push_back(output.ref.value);
  for (const Term& term : capture.gradients) results.push_back(term.ref.value);
  for (const Guard& guard : capture.guards) guarded.push_back(guard.ref.value);
  const std::vector<bool> feeds_results = graph.ancestors(results);
  const std::vector<bool> feeds_guards = graph.ancestors(guarded);
  for (Update& update : capture.updates) {
    const Source& source = capture.sources[update.source];
    if (source.kind == Source::Kind::argument) continue;
    if (feeds_guards[source.value]) {
      fail<CaptureError>("it both updates \"", source.name, "\" and reads it as a number, as ",
                         "BatchNorm with momentum=None does. Keep it a tensor, or set a momentum.");
    }
    update.chained = !feeds_results[source.value];
    if (!update.chained && graph.values[update.ref.value].depends_on_batch) {
      capture.feedback = source.name;
    }
  }
}

bool fill_survivors(const Subject& subject, Recorder& recorder) {
  Memory& memory = recorder.memory();
  const Graph& graph = recorder.graph();
  const auto any_varies = [&] {
    return std::ranges::any_of(memory.survivors(),
                               [&](ValueId value) { return graph.values[value].varies(); });
  };
  subject.release(false);
  if (any_varies()) subject.release(true);
  const bool varies = any_varies();
  const dispatch::Bypass bypass;
  memory.fill_survivors(
      [&](ValueId value) { return recorder.evaluator().evaluate(graph.ref(value)); });
  return varies;
}

}  // namespace headrace::graph
