#include "headrace/pipeline/draws.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <numeric>

#include "headrace/graph/shapes.h"
#include "headrace/graph/traits.h"
#include "headrace/pipeline/outputs.h"
#include "headrace/pipeline/partition_run.h"

namespace headrace::pipeline {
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
