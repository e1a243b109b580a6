#include "headrace/pipeline/partition_run.h"

#include <algorithm>
#include <utility>

#include "headrace/dispatch/random.h"

namespace headrace::pipeline {

using graph::Tensors;
using graph::ValueId;
using SourceKind = graph::Source::Kind;
using LayoutKind = shard::RowLayout::Kind;

PartitionRun::PartitionRun(std::shared_ptr<const shard::Partition> partition,
                           const graph::Inputs& inputs, uint64_t seed, Coordinator* replicas,
                           bool are_apart)
    : Binding(partition->capture, inputs, seed_of_part(seed, 0)),
      partition_(std::move(partition)),
      seed_(seed),
      replicas_(partition_->is_split ? replicas : nullptr),
      are_apart_(are_apart),
      is_absent_(partition_->is_gradient) {}

void PartitionRun::set_cotangents(const Tensors& cotangents) {
  const graph::Graph& graph = capture().graph;
  const dispatch::Bypass bypass;
  values().forget(partition_->is_gradient);
  std::vector<ValueId> given;
  bool has_all = true;
  for (size_t i = 0; i < sources_.size(); ++i) {
    const graph::Source& source = capture().sources[i];
    if (source.kind != SourceKind::cotangent) continue;
    const at::Tensor& cotangent = cotangents.at(source.index);
    const graph::TensorType& type = graph.type(source.value);
    has_all &= cotangent.defined();
    if (cotangent.defined()) given.push_back(source.value);
    // Zeros are made only if they are read.
    sources_[i] = cotangent.defined() ? compile::laid_out_as(cotangent, type) : at::Tensor();
  }
  is_absent_.assign(graph.values.size(), false);
  if (has_all) return;
  const std::vector<bool> flows = graph.descendants(given);
  for (size_t value = 0; value < flows.size(); ++value)
    is_absent_[value] = partition_->is_gradient[value] && !flows[value];
}

at::Tensor PartitionRun::input(const shard::PartInput& input, size_t part) {
  if (is_absent(input.value)) return {};
  const dispatch::Bypass bypass;
  return input.take(buffer_of(input.value), capture().graph.type(input.value), part);
}

bool PartitionRun::is_shared(const shard::PartResult& result) const {
  const LayoutKind kind = result.layout.kind;
  return kind == LayoutKind::pending || (kind == LayoutKind::split && !are_apart_);
}

Messages PartitionRun::exchange(const std::vector<shard::PartResult>& results,
                                const std::vector<Tensors>& outputs) {
  Coordinator::SyncPoint point{.topic = kJoiningResults};
  std::string types = concat(partition_->rounds.size(), " rounds:");
  for (size_t result = 0; result < results.size(); ++result) {
    if (!is_shared(results[result])) continue;
    types += concat(' ', c10::IntArrayRef(capture().graph.type(results[result].value).sizes));
    for (const Tensors& own : outputs) point.to_replicas.tensors.push_back(own[result]);
  }
  point.facts = {{Fact::About::replicas, "what the micro-batches' results add up to", types}};
  return replicas_->sync(std::move(point)).replicas;
}

void PartitionRun::join(size_t round, const std::vector<Tensors>& outputs) {
  const std::vector<shard::PartResult>& results = partition_->rounds[round].results;
  const std::vector<size_t>& owners = partition_->owners;
  const size_t self = replicas_ != nullptr ? replicas_->replica() : owners.size();
  const Messages gathered = replicas_ != nullptr ? exchange(results, outputs) : Messages();
  const dispatch::Bypass bypass;
  std::vector<size_t> next(gathered.size());
  for (size_t result = 0; result < results.size(); ++result) {
    if (!outputs.at(0)[result].defined()) continue;
    Tensors parts;
    auto own = outputs.begin();
    for (size_t part = 0; part < (partition_->is_split ? owners.size() : 1); ++part) {
      if (replicas_ == nullptr || owners[part] == self) {
        parts.push_back((*own++)[result]);
      } else {
        const size_t owner = owners[part];
        parts.push_back(is_shared(results[result]) ? gathered[owner].tensors.at(next[owner]++)
                                                   : at::Tensor());
      }
    }
    const ValueId value = results[result].value;
    values().set(value, results[result].join(parts, capture().graph.type(value)));
  }
}

void PartitionRun::run_effects() {
  const dispatch::Bypass bypass;
  for (const graph::NodeId id : partition_->effects) {
    const graph::Node& node = capture().graph.nodes[id];
    if (node.backward &&
        std::ranges::any_of(node.inputs(), [&](ValueId v) { return is_absent(v); }))
      continue;
    for (const ValueId input : node.inputs()) buffer_of(input);
    graph::run_node(capture().graph, node, values(), seed_of_part(seed_, 0));
  }
}

uint64_t seed_of_part(uint64_t seed, size_t part) { return dispatch::mix_seed(seed, part); }

}  // namespace headrace::pipeline
