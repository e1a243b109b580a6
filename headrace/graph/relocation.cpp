#include "headrace/graph/relocation.h"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <utility>

#include "headrace/dispatch/phantom.h"
#include "headrace/dispatch/sharded.h"

namespace headrace::graph {

// A tensor with a history goes along only if it is a view of one without.
std::vector<std::vector<size_t>> movable_groups(const std::vector<NamedTensor>& state) {
  Tensors tensors;
  tensors.reserve(state.size());
  for (const NamedTensor& entry : state) tensors.push_back(entry.tensor);
  std::vector<std::vector<size_t>> groups = dispatch::overlapping_groups(tensors);
  std::erase_if(groups, [&](const std::vector<size_t>& group) {
    return std::ranges::none_of(
        group, [&](size_t i) { return tensors[i].is_leaf() && !dispatch::is_phantom(tensors[i]); });
  });
  return groups;
}

Tensors tensors_at(const std::vector<NamedTensor>& state, const std::vector<size_t>& indices) {
  Tensors tensors;
  tensors.reserve(indices.size());
  for (const size_t index : indices) tensors.push_back(state[index].tensor);
  return tensors;
}

Swap::Swap(at::Tensor tensor, const at::Tensor& twin)
    : tensor_(std::move(tensor)), original_(tensor_.variable_data()) {
  dispatch::replace_data(tensor_, twin);
}

Swap::~Swap() { dispatch::replace_data(tensor_, original_); }

Relocation::Relocation(const std::vector<NamedTensor>& state, std::optional<c10::Device> device,
                       dispatch::Twin kind)
    : originals_(state.size()) {
  for (size_t i = 0; i < state.size() && kind == dispatch::Twin::phantom; ++i) {
    const at::Tensor& tensor = state[i].tensor;
    const bool is_unread = device && tensor.is_meta() && dispatch::has_own_shard(tensor);
    if (!is_unread && !dispatch::is_placeholder(tensor)) continue;
    const c10::InferenceMode same_kind(tensor.is_inference());
    const c10::NoGradGuard no_grad;
    TensorType type = TensorType::of(dispatch::shard_of(tensor));
    type.device = device.value_or(type.device);
    originals_[i] =
        swaps_.emplace_back(tensor, dispatch::assemble_like(tensor, dispatch::make_phantom(type)))
            .original();
  }
  if (!device) return;
  for (const std::vector<size_t>& group : movable_groups(state)) {
    const Tensors tensors = tensors_at(state, group);
    if (tensors[0].device() == *device) continue;
    if (kind == dispatch::Twin::phantom ? !dispatch::is_plain(tensors[0]) : tensors[0].is_meta())
      continue;
    const Tensors twins = dispatch::twins_on(tensors, *device, kind);
    for (size_t i = 0; i < group.size(); ++i) {
      originals_[group[i]] = swaps_.emplace_back(tensors[i], twins[i]).original();
    }
  }
}

}  // namespace headrace::graph
