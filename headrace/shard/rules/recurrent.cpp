// Recurrent layers, by batch. Time comes first in all but cuDNN's, which says where it is.
#include "headrace/shard/rules/table.h"

namespace headrace::shard {
namespace {

// Its states have a first dimension for the direction, or none.
Plan plan_layer(const ShardedCall& call) {
  if (call.dims() != 3 || !call["batch_sizes"].toListRef().empty()) return call.gathering();
  const auto state = [&](std::string_view name) {
    return Labels(call.dims(call.operand(name)) - 2, kWhole) + "b_";
  };
  const bool is_backward = call.name().ends_with("backward");
  const Labels hidden = state("hx_");
  Recipe recipe = by_names(call, {{"input", "_b_"},
                                  {"output", "_b_"},
                                  {"grad_output", "_b_"},
                                  {"hx_", hidden},
                                  {"cx_", hidden},
                                  {"cx_tmp", hidden},
                                  {"hy_", hidden},
                                  {"cy_", hidden},
                                  {"grad_hy", hidden},
                                  {"grad_cy", hidden}});
  recipe.results = is_backward ? std::vector<Labels>{"_b_", "__", "__", "_", "_", hidden, hidden}
                               : std::vector<Labels>{"_b_", hidden, hidden, Labels(kAuxiliary)};
  return call.plan(recipe);
}

Plan plan_cudnn(const ShardedCall& call) {
  if (call.dims() != 3 || !call["batch_sizes"].toListRef().empty()) return call.gathering();
  const Labels steps = call["batch_first"].toBool() ? "b__" : "_b_";
  Recipe recipe = by_names(call, {{"input", steps},
                                  {"output", steps},
                                  {"grad_output", steps},
                                  {"hx", "_b_"},
                                  {"cx", "_b_"},
                                  {"grad_hy", "_b_"},
                                  {"grad_cy", "_b_"}});
  const Labels cell = call.optional_tensor("cx").defined() ? "_b_" : Labels(kAuxiliary);
  recipe.results = {steps, "_b_", cell};
  // The weights' gradients follow, and otherwise what the backward pass needs.
  if (call.name().ends_with("backward"))
    recipe.results.resize(3 + call["weight"].toListRef().size());
  return call.plan(recipe);
}

// What one leaves for its backward pass has no layout, and so exists only in micro-batches.
Planner over_time(Planner planner) {
  return [planner = std::move(planner)](const ShardedCall& call) {
    return call.is_across_ranks() ? call.gathering() : planner(call);
  };
}

}  // namespace

void add_recurrent(Table& table) {
  table.add({"mkldnn_rnn_layer", "mkldnn_rnn_layer_backward"}, over_time(plan_layer));
  table.add({"_cudnn_rnn", "_cudnn_rnn_backward"}, over_time(plan_cudnn));
  table.add({"_thnn_fused_lstm_cell"}, "b_,b_,b_,_,_->b_,b_,b_");
  table.add({"_thnn_fused_lstm_cell_backward_impl"}, "b_,b_,b_,b_,b_->b_,b_,_");
  table.add({"_thnn_fused_gru_cell"}, "b_,b_,b_,_,_->b_,b_");
  table.add({"_thnn_fused_gru_cell_backward"}, "b_,b_->b_,b_,b_,_,_");
}

}  // namespace headrace::shard
