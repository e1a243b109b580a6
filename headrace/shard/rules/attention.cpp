// Fused attention, by batch and by head.
#include "headrace/shard/rules/table.h"

namespace headrace::shard {
namespace {

// Several of the queries' heads, `H`, may share one of the keys', `h`. A causal mask counts from
// the first query, so only without one can the queries, `q`, be cut. Dropout's mask is drawn
// for the whole, or by each micro-batch for itself.
Plan plan_attention(const ShardedCall& call) {
  const size_t query = call.operand("query");
  const size_t key = call.operand("key");
  if (call.dims(query) != 4 || call.dims(key) != 4 || call.sizes(key)[1] == 0 ||
      call.sizes(query)[1] < call.sizes(key)[1] ||
      (call.is_across_ranks() && call["dropout_p"].toDouble() != 0)) {
    return call.gathering();
  }
  const bool is_on_cpu = call.name().find("for_cpu") != std::string_view::npos;
  // Other kernels pad them, and cuDNN's has one more dimension.
  const bool is_cudnn = call.name().find("cudnn") != std::string_view::npos;
  const Labels padded = is_cudnn ? "bH__" : "bH_";
  const Labels rows = is_on_cpu ? "bHq" : padded;
  const Sizes scores{call.sizes(query)[0], call.sizes(query)[1], call.sizes(query)[2],
                     call.sizes(key)[2]};
  const std::map<std::string_view, Labels> by_name{
      {"query", "bHqd"},    {"key", "bhkd"},       {"value", "bhkv"},  {"out", "bHqv"},
      {"grad_out", "bHqv"}, {"grad_out_", "bHqv"}, {"logsumexp", rows}};
  Recipe recipe;
  Labels mask;
  for (const Slot& slot : call.slots()) {
    const std::string& name = call.op.schema().arguments()[slot.argument].name();
    Labels& labels = recipe.operands.emplace_back();
    if (!slot.spec) continue;
    if (by_name.contains(name)) labels = by_name.at(name);
    if (name.starts_with("attn_"))
      mask = labels = broadcast_labels("bHqk", scores, slot.spec->sizes);
  }
  recipe.multiples = {{.label = 'H', .base = 'h', .inner = scores[1] / call.sizes(key)[1]}};
  recipe.whole = is_on_cpu && !call["is_causal"].toBool() ? "kdv" : "qkdv";
  if (call.name().ends_with("backward")) {
    recipe.results = {"bHqd", "bhkd", "bhkv", mask};
    recipe.results.resize(call.op.schema().returns().size());
    recipe.orders = {call.spec(query).order, call.spec(key).order, call.spec(key + 1).order};
  } else {
    recipe.results = {"bHqv", rows};
    recipe.orders = {call.spec(query).order, is_on_cpu ? Order{0, 2, 1} : Order{0, 1, 2}};
  }
  return call.plan(recipe);
}

}  // namespace

void add_attention(Table& table) {
  table.add({"_scaled_dot_product_flash_attention_for_cpu",
             "_scaled_dot_product_flash_attention_for_cpu_backward",
             "_scaled_dot_product_flash_attention", "_scaled_dot_product_flash_attention_backward",
             "_scaled_dot_product_efficient_attention",
             "_scaled_dot_product_efficient_attention_backward",
             "_scaled_dot_product_cudnn_attention", "_scaled_dot_product_cudnn_attention_backward"},
            plan_attention);
}

}  // namespace headrace::shard
