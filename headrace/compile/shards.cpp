#include "headrace/compile/shards.h"

#include <algorithm>
#include <utility>

#include "headrace/base/error.h"

namespace headrace::compile {
namespace {

bool holds_sharded(const std::vector<graph::NamedTensor>& tensors) {
  return std::ranges::any_of(tensors, dispatch::is_sharded, &graph::NamedTensor::tensor);
}

std::shared_ptr<const dispatch::Distribution> distribution_of(const at::Tensor& tensor) {
  const dispatch::Payload* payload = dispatch::payload_of(tensor);
  return payload != nullptr ? payload->distribution() : nullptr;
}

// A graph would see the write to the shard, and not the history that the whole was given.
void check_untouched(const std::string& name, const at::Tensor& argument,
                     const dispatch::Payload* payload, const void* history) {
  if (dispatch::payload_of(argument) == payload && argument.grad_fn().get() == history) return;
  fail<CaptureError>("it changes the sharded argument \"", name, "\" in place, in its shape or ",
                     "with a gradient. Use the operator without the underscore.");
}

bool moves_data(const at::Tensor& tensor) {
  const dispatch::Payload* payload = dispatch::payload_of(tensor);
  return payload != nullptr && !payload->holds_elements();
}

// The shard of a view that moves data is a copy, so a graph cannot tell what that view aliases.
bool shares_base(const at::Tensor& view, const at::Tensor& other) {
  const dispatch::Payload* payload = dispatch::payload_of(other);
  if (payload == nullptr || &view == &other) return false;
  return dispatch::payload_of(view)->memory().is_same(payload->memory());
}

// The name of an input or a tensor of the state with the same base, or null.
const std::string* relative_of(const at::Tensor& view, const FunctionCall& call) {
  for (const auto* tensors : {&call.inputs, &call.subject.state}) {
    for (const auto& [name, tensor] : *tensors) {
      if (shares_base(view, tensor)) return &name;
    }
  }
  return nullptr;
}

void check_inputs_apart(const FunctionCall& call) {
  for (const auto& [name, tensor] : call.inputs) {
    const std::string* other = moves_data(tensor) ? relative_of(tensor, call) : nullptr;
    if (other == nullptr) continue;
    fail<CaptureError>("compile: \"", name, "\" is a view for which data must move, and shares ",
                       "memory with \"", *other, "\". Pass a clone() of it, or take the view ",
                       "inside the function.");
  }
}

void check_outputs_apart(const std::vector<at::Tensor>& outputs,
                         const std::vector<at::Tensor>& arguments, const FunctionCall& call) {
  for (const at::Tensor& output : outputs) {
    if (!moves_data(output)) continue;
    const auto is_related = [&](const at::Tensor& other) { return shares_base(output, other); };
    if (std::ranges::any_of(arguments, is_related) || std::ranges::any_of(outputs, is_related) ||
        relative_of(output, call) != nullptr) {
      fail<CaptureError>("it returns a view for which data must move, and which shares memory ",
                         "with an argument, its state or another result. Return a clone() of it.");
    }
  }
}

}  // namespace

graph::Result Assembly::restore(std::vector<at::Tensor> local_shards) const {
  for (size_t i = 0; i < local_shards.size(); ++i) {
    if (outputs[i]) local_shards[i] = outputs[i]->assemble(local_shards[i]);
  }
  dispatch::guard_links(local_shards, links);
  return {.outputs = std::move(local_shards), .structure = structure};
}

std::optional<FunctionCall> with_shards(const FunctionCall& call) {
  if (!holds_sharded(call.inputs) && !holds_sharded(call.subject.state)) return std::nullopt;
  check_inputs_apart(call);
  FunctionCall local = call;
  const auto& holder = holds_sharded(call.inputs) ? call.inputs : call.subject.state;
  const auto mesh = distribution_of(
      std::ranges::find_if(holder, dispatch::is_sharded, &graph::NamedTensor::tensor)->tensor);
  for (const auto& [name, tensor] : call.inputs) {
    if (!dispatch::is_sharded(tensor)) mesh->expect_replicated(tensor);
  }
  for (auto& [name, tensor] : local.inputs) {
    if (const auto whole = distribution_of(tensor)) local.key += name + '@' + whole->key();
    tensor = dispatch::shard_of(tensor);
  }
  for (auto& [name, tensor] : local.subject.state) {
    if (const auto whole = distribution_of(tensor)) local.key += name + '@' + whole->key();
    if (dispatch::is_sharded(tensor) && tensor.is_leaf() && !dispatch::has_own_shard(tensor)) {
      fail<CaptureError>("compile: \"", name,
                         "\" is a view of a sharded tensor for which data must ",
                         "move. Keep a clone() of it, or take the view inside the function.");
    }
    if (dispatch::has_own_shard(tensor)) tensor = dispatch::shard_of(tensor);
  }
  return local;
}

graph::Result run_on_shards(const FunctionCall& call, const std::vector<at::Tensor>& local_shards) {
  std::vector<at::Tensor> arguments = local_shards;
  std::vector<std::pair<const dispatch::Payload*, const void*>> before;
  for (size_t i = 0; i < local_shards.size(); ++i) {
    const auto whole = distribution_of(call.inputs[i].tensor);
    if (whole) arguments[i] = whole->assemble(local_shards[i]);
    before.emplace_back(dispatch::payload_of(arguments[i]), arguments[i].grad_fn().get());
  }
  dispatch::RandomMeshes random;
  graph::Result result = call.subject.run(arguments);
  for (size_t i = 0; i < local_shards.size(); ++i) {
    const auto [payload, history] = before[i];
    if (payload != nullptr) check_untouched(call.inputs[i].name, arguments[i], payload, history);
  }
  check_outputs_apart(result.outputs, arguments, call);
  if (random.found.size() > 1) {
    fail<CaptureError>("it draws random numbers on several meshes, which cannot share one seed. ",
                       "Compile the part for each mesh on its own.");
  }
  auto assembly = std::make_shared<Assembly>(
      Assembly{.links = dispatch::find_links(result.outputs, arguments),
               .random = random.found.empty() ? nullptr : random.found[0],
               .structure = result.structure});
  for (at::Tensor& output : result.outputs) {
    assembly->outputs.push_back(distribution_of(output));
    output = dispatch::shard_of(output);
  }
  result.structure = std::move(assembly);
  return result;
}

}  // namespace headrace::compile
