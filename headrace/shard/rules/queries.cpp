// Operators that answer with a number or a flag, or with nothing.
#include "headrace/shard/rules/table.h"

namespace headrace::shard {
namespace {

void ask_about_geometry(const Invocation& call) {
  for (c10::IValue& argument : call.stack) {
    const LocalShard* local_shard =
        argument.isTensor() ? LocalShard::of(argument.toTensor()) : nullptr;
    if (local_shard == nullptr) continue;
    const at::Tensor tensor = argument.toTensor();
    argument = probe_of(*local_shard->spec(), tensor.scalar_type(), tensor.device());
  }
  const dispatch::Bypass bypass;
  call.op.callBoxed(call.stack);
}

void ask_about_memory(const Invocation& call) {
  call["self"] = at::Tensor(LocalShard::of(call.tensor("self"))->memory());
  call.op.callBoxed(call.stack);
}

}  // namespace

void add_queries(Table& table) {
  table.add({"is_same_size", "_has_same_storage_numel", "dense_dim", "sparse_dim",
             "_assert_tensor_metadata", "_fused_sdp_choice"},
            [](const ShardedCall& /*call*/) { return ask_about_geometry; });
  table.add({"is_pinned", "record_stream"},
            [](const ShardedCall& /*call*/) { return ask_about_memory; });
  table.add({"_local_scalar_dense", "equal", "allclose", "_assert_async"}, &ShardedCall::gathering);
}

}  // namespace headrace::shard
