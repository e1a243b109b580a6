// Embeddings, and reading and writing by index. Only an embedding's indexed dimension stays cut.
#include <algorithm>

#include "headrace/dispatch/sharded.h"
#include "headrace/shard/rules/table.h"

namespace headrace::shard {
namespace {

bool is_everything(const layout::Range& range, int64_t size) {
  return range.start == 0 && range.length == size;
}

at::Tensor is_within(const at::Tensor& indices, const layout::Range& range) {
  return indices.ge(range.start).logical_and(indices.lt(range.end()));
}

// Each rank looks up its own rows and gives zeros for the rest. An index that is no row at all
// stays out of range.
Plan plan_embedding(const ShardedCall& call) {
  Recipe recipe = call.recipe("vd,...->...d");
  if (!recipe.fits) return call.gathering();
  recipe.unbroken = "v";
  recipe.kernel = [rows = call.sizes()[0]](const LocalCall& call) {
    const layout::Range own = call.ranges.at('v');
    if (is_everything(own, rows)) {
      call.run();
      return;
    }
    const at::Tensor& indices = call.tensor("indices");
    const at::Tensor is_row = is_within(indices, {0, rows});
    const at::Tensor is_foreign = is_row.logical_and(is_within(indices, own).logical_not());
    call["indices"] = indices.sub(own.start).where(is_row, indices).masked_fill(is_foreign, 0);
    call.run();
    call.stack[0].toTensor().masked_fill_(is_foreign.unsqueeze(-1), 0);
  };
  return call.plan(recipe);
}

// Other ranks' rows and the padding go to one more row, which is left out.
void embedding_backward_of_own_rows(const LocalCall& call) {
  const layout::Range own = call.ranges.at('v');
  if (is_everything(own, call["num_weights"].toInt())) {
    call.run();
    return;
  }
  const at::Tensor& indices = call.tensor("indices");
  const at::Tensor counts =
      is_within(indices, own).logical_and(indices.ne(call["padding_idx"].toInt()));
  call["indices"] = indices.sub(own.start).masked_fill(counts.logical_not(), own.length);
  call["num_weights"] = own.length + 1;
  call["padding_idx"] = own.length;
  call.run();
  call.stack[0] = call.stack[0].toTensor().slice(0, 0, own.length);
}

Recipe embedding_backward_recipe(const ShardedCall& call) {
  Recipe recipe = call.recipe("...d,...->vd");
  if (recipe.fits && call["scale_grad_by_freq"].toBool()) recipe.whole = recipe.operands[1];
  return recipe;
}

// The arguments do not show how the weight is cut, so autograd is asked each time.
void embedding_backward(const Invocation& invocation) {
  const ShardedCall call(invocation);
  Recipe recipe = embedding_backward_recipe(call);
  if (!recipe.fits) {
    call.gathering()(invocation);
    return;
  }
  const Sizes sizes{call["num_weights"].toInt(), call.sizes().back()};
  const at::Tensor leaf = dispatch::leaf_being_differentiated();
  const LocalShard* weight = LocalShard::of(leaf);
  const bool is_known = weight != nullptr && weight->grid() == call.grid && leaf.sizes() == sizes;
  std::vector<layout::Operand> operands = call.operands();
  operands.push_back({is_known ? weight->layout().with_pending(0) : Layout::replicated(sizes)});
  recipe.operands.emplace_back("vd");
  recipe.unread = {2};
  recipe.unbroken = "v";
  recipe.kernel = embedding_backward_of_own_rows;
  const auto solution = layout::propagate(recipe, operands, call.grid->shape());
  (solution ? call.plan(recipe, *solution) : call.gathering())(invocation);
}

// The operands share each other dimension in which all have one size.
Plan plan_by_element(const ShardedCall& call) {
  Labels labels = with_whole(call.labels(), call.dim_list("dim", call.dims()));
  for (const Slot& slot : call.slots()) {
    if (!slot.spec || slot.spec->sizes.size() != labels.size()) return call.gathering();
    for (size_t dim = 0; dim < labels.size(); ++dim) {
      if (slot.spec->sizes[dim] != call.sizes()[dim]) labels[dim] = kWhole;
    }
  }
  Recipe recipe;
  recipe.operands.assign(call.slots().size(), labels);
  if (call.name() == "gather" && !labels.empty()) {
    recipe.operands[1][call.dim("dim", labels.size())] = 'i';
  }
  recipe.results = {recipe.operands[1]};
  return call.plan(recipe);
}

Plan plan_by_slice(const ShardedCall& call) {
  if (call.dims() == 0) return call.gathering();
  const size_t dim = call.dim("dim", call.dims());
  const Labels labels = with_whole(call.labels(), {static_cast<int64_t>(dim)});
  Recipe recipe;
  recipe.operands = {labels, "", labels};
  recipe.results = {labels};
  if (call.name() == "index_select" && call.dims(1) == 1) {
    recipe.operands[1] = "i";
    recipe.results[0][dim] = 'i';
  }
  return call.plan(recipe);
}

// `self[indices]`, and the shape and labels of what it gives.
struct Indexed {
  Recipe recipe;
  Labels result;
  Sizes sizes;
};

std::optional<Indexed> indexed_by(const ShardedCall& call) {
  const size_t count = call["indices"].toListRef().size();
  layout::Shapes shapes;
  Sizes dims;
  for (size_t i = 0; i < count; ++i) {
    const Slot& slot = call.slots()[i + 1];
    shapes.push_back(slot.spec ? std::optional(slot.spec->sizes) : std::nullopt);
    if (!slot.spec) continue;
    if (slot.tensor.element_size() == 1) return std::nullopt;  // a mask
    dims.push_back(static_cast<int64_t>(i));
  }
  if (dims.empty() || count > call.dims() || call.dims() > 26) return std::nullopt;
  const layout::Rule indices =
      layout::parse_rule(layout::broadcasting_rule(count, 1), shapes).value();
  Indexed indexed;
  Labels& self = indexed.recipe.operands.emplace_back();
  for (int64_t dim = 0; dim < std::ssize(call.sizes()); ++dim) {
    const bool is_indexed = std::ranges::count(dims, dim) > 0;
    self += is_indexed ? kWhole : static_cast<char>('a' + dim);
    if (is_indexed) continue;
    indexed.result += self.back();
    indexed.sizes.push_back(call.sizes()[dim]);
  }
  Sizes common(indices.results[0].size(), 1);
  for (size_t i = 0; i < count; ++i) {
    const Labels& labels = indexed.recipe.operands.emplace_back(indices.operands[i]);
    for (size_t dim = 0; dim < labels.size(); ++dim) {
      if (labels[dim] != kWhole) common[indices.results[0].find(labels[dim])] = (*shapes[i])[dim];
    }
  }
  // Indices that are not neighbours put their dimensions first.
  const int64_t place = dims.back() - dims[0] + 1 == std::ssize(dims) ? dims[0] : 0;
  indexed.result.insert(place, indices.results[0]);
  indexed.sizes.insert(indexed.sizes.begin() + place, common.begin(), common.end());
  indexed.recipe.whole = indices.results[0];
  return indexed;
}

Plan plan_index(const ShardedCall& call) {
  std::optional<Indexed> indexed = indexed_by(call);
  if (!indexed) return call.gathering();
  indexed->recipe.whole.clear();
  indexed->recipe.results = {indexed->result};
  return call.plan(indexed->recipe);
}

Plan plan_index_put(const ShardedCall& call) {
  std::optional<Indexed> indexed = indexed_by(call);
  if (!indexed) return call.gathering();
  Recipe& recipe = indexed->recipe;
  recipe.operands.push_back(
      broadcast_labels(indexed->result, indexed->sizes, call.sizes(call.operand("values"))));
  recipe.results = {recipe.operands[0]};
  return call.plan(recipe);
}

}  // namespace

void add_indexing(Table& table) {
  table.add({"embedding"}, plan_embedding);
  table.add({"embedding_dense_backward"}, [](const ShardedCall& call) {
    return call.is_across_ranks() ? embedding_backward : call.plan(embedding_backward_recipe(call));
  });
  table.add({"gather", "scatter", "scatter_add", "scatter_reduce"}, plan_by_element);
  table.add({"bucketize.Tensor"}, "...,_->...");
  table.add({"searchsorted.Tensor"}, [](const ShardedCall& call) {
    if (call.has("sorter")) return call.gathering();
    return call.plan(call.recipe(call.dims() == 1 ? "_,...->..." : "..._,...i->...i"));
  });
  table.add({"isin.Tensor_Tensor"}, "...,_->...");
  table.add({"index_select", "index_add", "index_copy", "index_fill"}, plan_by_slice);
  table.add({"index", "_unsafe_index"}, plan_index);
  table.add({"index_put", "_index_put_impl", "_unsafe_index_put"}, plan_index_put);
}

}  // namespace headrace::shard
