#include "headrace/pipeline/partition_run.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "headrace/dispatch/random.h"
#include "headrace/graph/shapes.h"
#include "headrace/graph/traits.h"
#include "headrace/pipeline/outputs.h"

namespace headrace::pipeline {

using graph::Tensors;
using graph::ValueId;
using SourceKind = graph::Source::Kind;
using LayoutKind = shard::RowLayout::Kind;

PartitionRun::PartitionRun(std::shared_ptr<const shard::Partition> partition,
                           const graph::Inputs& inputs, uint64_t seed,
                           runtime::Coordinator* replicas, bool are_apart)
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

runtime::Messages PartitionRun::exchange(const std::vector<shard::PartResult>& results,
                                         const std::vector<Tensors>& outputs) {
  runtime::Coordinator::SyncPoint point{.topic = kJoiningResults};
  std::string types = concat(partition_->rounds.size(), " rounds:");
  for (size_t result = 0; result < results.size(); ++result) {
    if (!is_shared(results[result])) continue;
    types += concat(' ', c10::IntArrayRef(capture().graph.type(results[result].value).sizes));
    for (const Tensors& own : outputs) point.to_replicas.tensors.push_back(own[result]);
  }
  point.facts = {
      {runtime::Fact::About::replicas, "what the micro-batches' results add up to", types}};
  return replicas_->sync(std::move(point)).replicas;
}

void PartitionRun::join(size_t round, const std::vector<Tensors>& outputs) {
  const std::vector<shard::PartResult>& results = partition_->rounds[round].results;
  const std::vector<size_t>& owners = partition_->owners;
  const size_t self = replicas_ != nullptr ? replicas_->replica() : owners.size();
  const runtime::Messages gathered =
      replicas_ != nullptr ? exchange(results, outputs) : runtime::Messages();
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

namespace {

using dispatch::Operator;
using dispatch::Stack;
using shard::SplitDim;

// Under autograd, so that a backward pass that draws again finds each part's own state.
void draw_in_parts(const Operator& op, Stack& stack, const shard::Draw& draw, size_t parts,
                   uint64_t seed, dispatch::Seeding::Redraw redraw) {
  const std::optional<int> size = op.schema().argumentIndexWithName("size");
  std::vector<Stack> results;
  for (size_t part = 0; part < parts; ++part) {
    Stack arguments;
    auto dim = draw.operands.begin();
    std::vector<std::pair<size_t, SplitDim>> written;
    for (const c10::IValue& argument : stack) {
      arguments.push_back(graph::map_tensors(argument, [&](const at::Tensor& tensor) {
        if (!graph::is_operand(tensor) || !*dim++) return tensor;
        if (graph::writes_argument(op, arguments.size()))
          written.emplace_back(arguments.size(), dim[-1]);
        return shard::part_of(tensor, dim[-1], part).clone();
      }));
    }
    if (size) {
      std::vector<int64_t> sizes = stack[*size].toIntVector();
      const SplitDim& along = draw.results.at(0);
      sizes[along.dim] = along.split.local(sizes[along.dim], part);
      arguments[*size] = sizes;
    }
    redraw(results.emplace_back(arguments), seed_of_part(seed, part));
    for (const auto& [index, along] : written)
      shard::set_part(stack[index].toTensor(), along, part, arguments[index].toTensor());
  }
  if (op.schema().name().ends_with('_')) {
    stack.resize(1);
    return;
  }
  stack = results[0];
  for (size_t i = 0; i < std::min(stack.size(), draw.results.size()); ++i) {
    if (!draw.results[i]) continue;
    const SplitDim& along = draw.results[i];
    graph::Tensors each;
    std::vector<int64_t> rows;
    for (const Stack& own : results) {
      rows.push_back(along.split.axis->count(each.size()));
      each.push_back(own[i].toTensor());
    }
    stack[i] = join_rows(each, rows, {.dim = along.dim, .inner = along.split.inner});
  }
}

SplitDim first_multiple(c10::IntArrayRef sizes, const shard::Axis& axis) {
  for (int64_t dim = 0; dim < std::ssize(sizes); ++dim) {
    if (sizes[dim] > 0 && sizes[dim] % axis.total() == 0)
      return {.dim = dim, .split = {.axis = &axis, .inner = sizes[dim] / axis.total()}};
  }
  return {};
}

}  // namespace

dispatch::Seeding::Divide divide_draws(const std::map<uint64_t, shard::Draw>& draws,
                                       uint64_t seed) {
  return [&draws, seed](const Operator& op, Stack& stack, uint64_t stream, auto redraw) {
    const auto found = draws.find(stream);
    if (found == draws.end()) return false;
    const shard::Draw& draw = found->second;
    for (const std::vector<SplitDim>* dims : {&draw.operands, &draw.results}) {
      const auto first =
          std::ranges::find_if(*dims, [](const SplitDim& each) { return each.dim >= 0; });
      if (first == dims->end()) continue;
      draw_in_parts(op, stack, draw, first->split.axis->parts(), seed, redraw);
      return true;
    }
    return false;
  };
}

dispatch::Seeding::Divide divide_draws(const std::vector<int64_t>& rows, uint64_t seed) {
  shard::Axis axis{.starts = {0}};
  std::partial_sum(rows.begin(), rows.end(), std::back_inserter(axis.starts));
  return [axis, seed](const Operator& op, Stack& stack, uint64_t /*stream*/, auto redraw) {
    const graph::Tensors operands = graph::operands_of(stack);
    const std::optional<int> size = op.schema().argumentIndexWithName("size");
    if (axis.parts() == 1 || (!size && operands.empty())) return false;
    const std::vector<int64_t> sizes =
        size ? stack[*size].toIntVector() : operands[0].sizes().vec();
    const SplitDim dim = first_multiple(sizes, axis);
    if (!dim) return false;
    shard::Draw draw{.results =
                         std::vector(op.schema().name() == "aten::native_dropout" ? 2 : 1, dim)};
    for (const at::Tensor& operand : operands) {
      const bool has_rows =
          operand.dim() == std::ssize(sizes) && operand.size(dim.dim) == sizes[dim.dim];
      draw.operands.push_back(has_rows ? dim : SplitDim());
    }
    draw_in_parts(op, stack, draw, axis.parts(), seed, redraw);
    return true;
  };
}

}  // namespace headrace::pipeline
