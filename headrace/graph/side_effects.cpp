#include "headrace/graph/side_effects.h"

#include <ATen/ops/empty_like.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <utility>

#include "headrace/dispatch/sharded.h"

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
  const c10::NoGradGuard no_grad;
  const auto add = [&](const std::string& name, const at::Tensor& old, const at::Tensor& next) {
    if (next.sizes() != old.sizes() || next.dtype() != old.dtype()) {
      fail<CaptureError>("it changes \"", name, "\" from ", TensorType::of(old), " to ",
                         TensorType::of(next), ". Do that before the step.");
    }
    const at::Tensor copy = at::empty_like(old).copy_(next);
    memory.region_of(dispatch::shard_of(old)).replacement =
        memory.read(dispatch::shard_of(copy)).value;
  };
  for (const Entry& entry : entries_) {
    if (!same_memory(entry.state->tensor, entry.data)) {
      add(entry.state->name, entry.data, entry.state->tensor);
    }
  }
  for (const auto& [index, next] : result.replaced) {
    add(state_.at(index).name, state_[index].tensor, next);
  }
}

std::string classify_updates(Capture& capture) {
  if (capture.updates.empty()) return {};
  const Graph& graph = capture.graph;
  std::vector<ValueId> results;
  std::vector<ValueId> guarded;
  results.reserve(capture.outputs.size() + capture.gradients.size());
  guarded.reserve(capture.guards.size());
  for (const Output& output : capture.outputs) results.push_back(output.ref.value);
  for (const Term& term : capture.gradients) results.push_back(term.ref.value);
  for (const Guard& guard : capture.guards) guarded.push_back(guard.ref.value);
  std::vector<bool> feeds_results = graph.ancestors(results);
  // What an update reads feeds the next micro-batch's results, if its target feeds this one's.
  for (size_t known = 0; std::exchange(known, results.size()) != results.size();) {
    for (const Update& update : capture.updates) {
      if (feeds_results[capture.sources[update.source].value] &&
          std::ranges::count(results, update.ref.value) == 0)
        results.push_back(update.ref.value);
    }
    if (results.size() != known) feeds_results = graph.ancestors(results);
  }
  const std::vector<bool> feeds_guards = graph.ancestors(guarded);
  std::string obstacle;
  for (Update& update : capture.updates) {
    const Source& source = capture.sources[update.source];
    if (source.kind == Source::Kind::argument) continue;
    update.chained = !feeds_results[source.value];
    if (feeds_guards[source.value]) {
      obstacle = concat("both updates \"", source.name, "\" and reads it as a number, as ",
                        "BatchNorm with momentum=None does");
    } else if (!update.chained && graph.values[update.ref.value].depends_on_batch) {
      obstacle = concat("updates \"", source.name, "\" from the batch and also computes with it");
    }
  }
  return obstacle;
}

}  // namespace headrace::graph
