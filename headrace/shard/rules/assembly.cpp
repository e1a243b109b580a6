// Concatenation, repetition, padding, and the gradients of slices.
#include <algorithm>
#include <numeric>

#include "headrace/layout/views.h"
#include "headrace/shard/rules/table.h"

namespace headrace::shard {
namespace {

Recipe of_list(const ShardedCall& call, const Labels& labels) {
  Recipe recipe;
  recipe.operands.assign(call.slots().size(), labels);
  recipe.accepts_anything = true;
  const auto is_alike = [&](const Slot& slot) {
    return slot.tensor.dtype() == call.slots()[0].tensor.dtype();
  };
  if (keeps_sums(call, 0) && std::ranges::all_of(call.slots(), is_alike)) {
    recipe.linear.resize(call.slots().size());
    std::iota(recipe.linear.begin(), recipe.linear.end(), 0);
  }
  return recipe;
}

// Tensors of one size may stay cut along the dimension that joins them, as blocks of `J`.
Plan plan_cat(const ShardedCall& call) {
  const auto is_skipped = [](const Slot& slot) { return slot.spec->sizes == Sizes{0}; };
  const auto first = std::ranges::find_if_not(call.slots(), is_skipped);
  if (first == call.slots().end() || first->spec->sizes.empty()) return call.gathering();
  const Sizes& sizes = first->spec->sizes;
  const size_t dim = call.dim("dim", sizes.size());
  const bool are_blocks = std::ranges::all_of(
      call.slots(), [&](const Slot& slot) { return slot.spec->sizes == sizes; });
  Labels labels = layout::numbered_labels(sizes.size());
  labels[dim] = are_blocks ? 'j' : kWhole;
  Recipe recipe = of_list(call, labels);
  for (size_t i = 0; i < call.slots().size(); ++i) {
    if (is_skipped(call.slots()[i])) recipe.operands[i].clear();
  }
  labels[dim] = are_blocks ? 'J' : kWhole;
  recipe.multiples = {{.label = 'J', .base = 'j', .outer = std::ssize(call.slots())}};
  recipe.results = {labels};
  return call.plan(recipe);
}

Plan plan_stack(const ShardedCall& call) {
  Recipe recipe = of_list(call, call.labels());
  recipe.results = {call.labels().insert(call.dim("dim", call.dims() + 1), 1, kWhole)};
  return call.plan(recipe);
}

Recipe rearranging(const ShardedCall& call, const Labels& operand, const Labels& result) {
  Recipe recipe;
  recipe.operands = {operand};
  recipe.results = {result};
  if (keeps_sums(call, 0)) recipe.linear = {0};
  return recipe;
}

Plan plan_repeat(const ShardedCall& call) {
  const Labels all = call.labels();
  Labels operand(all.size(), kWhole);
  Labels result;
  for (const views::Dim& dim :
       views::dim_map("repeat", call.sizes(), {call["repeats"].toIntVector()})) {
    const bool is_kept = dim.kind == views::Dim::Kind::input_dim;
    result += is_kept ? all[dim.number] : kWhole;
    if (is_kept) operand[dim.number] = all[dim.number];
  }
  // Each micro-batch may repeat a single element for its own rows.
  const Labels own = layout::numbered_labels(all.size() + result.size()).substr(all.size());
  Labels repeated(result.size(), kWhole);
  for (size_t back = 1; back <= result.size() && !call.is_across_ranks(); ++back) {
    const size_t dim = result.size() - back;
    if (result[dim] == kWhole && (back > all.size() || call.sizes()[all.size() - back] == 1))
      result[dim] = repeated[dim] = own[dim];
  }
  Recipe recipe = rearranging(call, operand, result);
  recipe.size_arguments = {{"repeats", repeated}};
  return call.plan(recipe);
}

Plan plan_padding(const ShardedCall& call) {
  const Sizes pads = call["pad"].toIntVector();
  Labels labels = call.labels();
  for (size_t i = 0; i < std::min(pads.size(), 2 * labels.size()); ++i) {
    if (pads[i] != 0) labels[labels.size() - 1 - (i / 2)] = kWhole;
  }
  Recipe recipe = rearranging(call, labels, labels);
  recipe.linear.clear();
  return call.plan(recipe);
}

// The gradient of a view, put among zeros of the input's shape.
Plan plan_view_backward(const ShardedCall& call) {
  const Sizes sizes = call["input_sizes"].toIntVector();
  if (call.sizes() == sizes && call.is_across_ranks()) {
    return composed([](const Invocation& call) {
      return Stack{call.tensor("grad_output").clone(c10::MemoryFormat::Contiguous)};
    });
  }
  const size_t dim = call.dim("dim", sizes.size());
  Labels input = layout::numbered_labels(sizes.size());
  if (call.sizes() != sizes) input[dim] = kWhole;
  const Labels gradient = call.name() == "select_backward" ? Labels(input).erase(dim, 1) : input;
  Recipe recipe = rearranging(call, gradient, input);
  recipe.size_arguments = {{"input_sizes", input}};
  return call.plan(recipe);
}

// The gradient of `diagonal` or `unfold`, which has a last dimension of its own.
Plan plan_window_backward(const ShardedCall& call) {
  const size_t dims = call["input_sizes"].toListRef().size();
  const bool is_diagonal = call.name() == "diagonal_backward";
  Labels input = layout::numbered_labels(dims);
  for (const char* name : {"dim", "dim1", "dim2"}) {
    if (call.has(name)) input = with_whole(input, call.dim_list(name, dims));
  }
  Labels gradient = input;
  if (is_diagonal) std::erase(gradient, kWhole);
  Recipe recipe = rearranging(call, gradient + kWhole, input);
  recipe.size_arguments = {{"input_sizes", input}};
  return call.plan(recipe);
}

Plan plan_diagonal_matrix(const ShardedCall& call) {
  const Labels batch = layout::numbered_labels(call.dims() - 1);
  const size_t first = call.dim("dim1", call.dims() + 1);
  const size_t second = call.dim("dim2", call.dims() + 1);
  Labels result = batch;
  result.insert(std::min(first, second), 1, kWhole).insert(std::max(first, second), 1, kWhole);
  return call.plan(rearranging(call, batch + kWhole, result));
}

Plan plan_view_scatter(const ShardedCall& call) {
  if (call.dims() == 0) return call.gathering();
  const size_t dim = call.dim("dim", call.dims());
  const Labels labels = with_whole(call.labels(), {static_cast<int64_t>(dim)});
  Recipe recipe;
  recipe.operands = {labels,
                     call.name() == "select_scatter" ? Labels(labels).erase(dim, 1) : labels};
  recipe.results = {labels};
  return call.plan(recipe);
}

}  // namespace

void add_assembly(Table& table) {
  table.add({"cat"}, plan_cat);
  table.add({"stack", "_stack"}, plan_stack);
  table.add({"repeat"}, plan_repeat);
  table.add({"constant_pad_nd"}, plan_padding);
  table.add({"slice_backward", "select_backward"}, plan_view_backward);
  table.add({"diagonal_backward", "unfold_backward"}, plan_window_backward);
  table.add({"slice_scatter", "select_scatter"}, plan_view_scatter);
  table.add({"diag_embed"}, plan_diagonal_matrix);
  table.add({"tril", "triu"}, "...__->...__");
}

}  // namespace headrace::shard
