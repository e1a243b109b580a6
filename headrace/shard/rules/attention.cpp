// Fused attention, by batch and by head. A sequence that is cut becomes a cut of the heads for the
// time of the call, by all-to-all.
#include "headrace/shard/conversion.h"
#include "headrace/shard/rules/table.h"

namespace headrace::shard {
namespace {

// The keys' heads, cut also by what cuts the sequence. Nothing unless each rank gets as many.
std::optional<layout::Division> heads_for_sequence(const ShardedCall& call) {
  const Layout& query = call.spec(call.operand("query")).layout;
  const Layout& key = call.spec(call.operand("key")).layout;
  layout::Factor heads{.size = layout::size_of(key.dims[1]),
                       .parts = layout::parts_of(query.dims[1])};
  const std::vector<layout::Part> sequence = layout::parts_of(query.dims[2]);
  heads.parts.insert(heads.parts.end(), sequence.begin(), sequence.end());
  if (sequence.empty() || !heads.is_even()) return std::nullopt;
  return layout::simplified({heads});
}

// The results with rows go back to the layouts of the operands that they stand for.
std::optional<Plan> plan_by_heads(const ShardedCall& call, const Recipe& recipe,
                                  const layout::Division& heads) {
  const size_t query = call.operand("query");
  std::vector<layout::Operand> operands = call.operands();
  for (size_t i = 0; i < operands.size(); ++i) {
    std::optional<Layout>& layout = operands[i].layout;
    if (!layout || recipe.operands[i].size() < 3 || !recipe.operands[i].starts_with('b') ||
        recipe.operands[i][1] == kWhole)
      continue;
    const int64_t inner = layout::size_of(layout->dims[1]) / layout::size_of(heads);
    layout = Layout::replicated(layout->sizes());
    layout->dims[0] = call.spec(query).layout.dims[0];
    layout->dims[1] = layout::simplified(layout::joined(heads, layout::undivided(inner)));
  }
  const auto solution = layout::propagate(recipe, operands, call.grid->shape());
  if (!solution) return std::nullopt;
  std::vector<Layout> homes;
  for (size_t i = 0; i < (call.name().ends_with("backward") ? 3 : 1); ++i)
    homes.push_back(call.spec(query + i).layout.with_pending(0));
  return [plan = call.plan(recipe, *solution), homes](const Invocation& call) {
    plan(call);
    for (size_t i = 0; i < homes.size(); ++i) {
      const at::Tensor result = call.stack[i].toTensor();
      if (!result.defined()) continue;
      Layout home = homes[i];
      home.dims[3] = layout::undivided(result.size(3));
      call.stack[i] = copy_as(result, call.grid,
                              call.grid->dense_spec(home, LocalShard::of(result)->spec()->order));
    }
  };
}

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
  const auto heads = call.is_across_ranks() ? heads_for_sequence(call) : std::nullopt;
  const bool needs_all_queries = recipe.whole.starts_with('q') || call.is_divided(key, {2});
  const auto by_heads =
      heads && needs_all_queries ? plan_by_heads(call, recipe, *heads) : std::nullopt;
  return by_heads ? *by_heads : call.plan(recipe);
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
