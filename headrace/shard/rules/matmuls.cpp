// Matmuls. A cut inner dimension leaves a pending sum.
#include "headrace/shard/rules/table.h"

namespace headrace::shard {
namespace {

// `rule` begins with a term for the addend, which broadcasts to the result.
Planner with_addend(std::string_view rule) {
  return [rule](const ShardedCall& call) {
    Recipe recipe = call.recipe(rule);
    if (!recipe.fits) return call.gathering();
    Sizes sizes;
    for (const char label : recipe.results[0]) {
      const size_t holder = recipe.operands[1].find(label) != Labels::npos ? 1 : 2;
      sizes.push_back(call.sizes(holder)[recipe.operands[holder].find(label)]);
    }
    recipe.operands[0] = broadcast_labels(recipe.results[0], sizes, call.sizes(0));
    recipe.addends = {0};
    return call.plan(recipe);
  };
}

// Of nn.Bilinear. Each operand lacks the dimensions that it is expanded along.
Plan plan_trilinear(const ShardedCall& call) {
  const Labels all = layout::numbered_labels(call.dims(0) + call["expand1"].toListRef().size());
  const auto without = [&](std::string_view argument) {
    Labels labels = with_whole(all, call[argument].toIntVector());
    std::erase(labels, kWhole);
    return labels;
  };
  Recipe recipe;
  recipe.operands = {without("expand1"), without("expand2"), without("expand3")};
  recipe.results = {without("sumdim")};
  return call.plan(recipe);
}

}  // namespace

void add_matmuls(Table& table) {
  table.add({"mm"}, "ik,kj->ij");
  table.add({"bmm"}, "bik,bkj->bij");
  table.add({"mv"}, "ik,k->i");
  table.add({"dot", "vdot"}, "k,k->");
  table.add({"_euclidean_dist", "_cdist_forward"}, "...i_,...j_->...ij");
  table.add({"_cdist_backward"}, "...ij,...i_,...j_,...ij->...i_");
  table.add({"_trilinear"}, plan_trilinear);
  table.add({"addmm"}, with_addend("...,ik,kj->ij"));
  table.add({"baddbmm"}, with_addend("...,bik,bkj->bij"));
  table.add({"addbmm"}, with_addend("...,bik,bkj->ij"));
  table.add({"addmv"}, with_addend("...,ik,k->i"));
  table.add({"addr"}, with_addend("...,i,j->ij"));
}

}  // namespace headrace::shard
