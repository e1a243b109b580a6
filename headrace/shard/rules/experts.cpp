// Grouped matmuls whose groups are cut, as a mixture of experts has them. The ranks have the same
// rows, so each multiplies those of its own experts, and the result is a pending sum.
#include <ATen/ops/_grouped_mm.h>
#include <torch/library.h>

#include <algorithm>
#include <mutex>

#include "headrace/graph/graph.h"
#include "headrace/shard/rules/table.h"

namespace headrace::shard {
namespace {

// Of `count` groups from the `first`. A stack of matrices has only those.
at::Tensor multiply_own_groups(const at::Tensor& left, const at::Tensor& right,
                               const at::Tensor& offsets, int64_t first, int64_t count) {
  const dispatch::Bypass bypass;
  const bool has_matrices = right.dim() == 3;
  const at::Tensor ends = offsets.cpu();
  const int64_t begin = first > 0 ? ends[first - 1].item<int64_t>() : 0;
  const int64_t end = count > 0 ? ends[first + count - 1].item<int64_t>() : begin;
  at::Tensor result = has_matrices ? left.new_zeros({left.size(0), right.size(2)})
                                   : left.new_zeros({count, left.size(0), right.size(1)});
  if (end <= begin) return result;
  const at::Tensor own = offsets.narrow(0, first, count).sub(begin);
  if (!has_matrices)
    return result.copy_(
        at::_grouped_mm(left.slice(1, begin, end), right.slice(0, begin, end), own));
  result.slice(0, begin, end).copy_(at::_grouped_mm(left.slice(0, begin, end), right, own));
  return result;
}

TORCH_LIBRARY_FRAGMENT(headrace, library) {
  library.def(
      "grouped_mm(Tensor left, Tensor right, Tensor offsets, int first, int count) -> Tensor");
  library.impl("grouped_mm", c10::DispatchKey::CompositeExplicitAutograd, multiply_own_groups);
}

// No operand of a weight's gradient shows how the experts are cut, so that follows the last stack
// of as many matrices on its mesh.
layout::Division division_of_groups(const ShardedCall& call) {
  static std::mutex mutex;
  static std::map<std::pair<uint64_t, int64_t>, layout::Division> latest;
  const std::scoped_lock lock(mutex);
  layout::Division& division = latest[{call.grid->id(), call.sizes(2)[0]}];
  if (call.dims(1) == 3) division = call.spec(1).layout.dims[0];
  return division;
}

Plan plan_grouped_matmul(const ShardedCall& call) {
  if (!call.is_across_ranks() || call.dims(0) != 2 || !call.has("offs") || call.has("bias") ||
      call.has("out_dtype"))
    return call.gathering();
  const layout::Division groups = division_of_groups(call);
  const auto is_whole_axis = [&](const layout::Part& part) {
    return part.size == call.grid->shape()[part.axis];
  };
  if (groups.size() != 1 || !layout::is_divided(groups) ||
      !std::ranges::all_of(groups[0].parts, is_whole_axis))
    return call.gathering();
  const std::vector<layout::Range> ranges = layout::ranges_of(groups, call.grid->coordinate());
  const layout::Range own = ranges.empty() ? layout::Range() : ranges[0];
  const bool has_matrices = call.dims(1) == 3;
  std::vector<Layout> operands(3);
  for (size_t i = 0; i < 3; ++i) operands[i] = Layout::replicated(call.sizes(i));
  Layout result = Layout::replicated({call.sizes(0)[0], call.sizes(1).back()});
  if (has_matrices) {
    operands[1].dims[0] = groups;
    result.pending = operands[1].dividing_axes();
  } else {
    result.dims.insert(result.dims.begin(), groups);
  }
  return composed([operands, result, own](const Invocation& call) {
    static const Operator op = graph::find_operator("headrace::grouped_mm");
    Stack stack;
    for (const Layout& layout : operands)
      stack.emplace_back(read_as(call.stack[stack.size()].toTensor(), *call.grid, layout));
    stack.insert(stack.end(), {own.start, own.length});
    op.callBoxed(stack);
    const SpecPointer spec = call.grid->dense_spec(result, layout::row_major(result.dims.size()));
    return Stack{LocalShard::wrap(call.grid, spec, stack[0].toTensor())};
  });
}

}  // namespace

void add_experts(Table& table) { table.add({"_grouped_mm"}, plan_grouped_matmul); }

}  // namespace headrace::shard
