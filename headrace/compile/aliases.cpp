#include "headrace/compile/aliases.h"

#include <c10/core/GradMode.h>

#include <tuple>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "headrace/dispatch/compiled_node.h"
#include "headrace/dispatch/modes.h"

namespace headrace::compile {
namespace {

using graph::Tensors;
using graph::TensorType;

const void* identity_of(const at::Tensor& tensor) { return tensor.unsafeGetTensorImpl(); }

// Finds the base of each returned tensor, and makes it an output if it is nothing else.
class Bases {
 public:
  Bases(const Tensors& arguments, const std::vector<graph::NamedTensor>& state,
        const graph::Result& result) {
    for (size_t i = 0; i < arguments.size(); ++i) {
      known_[identity_of(arguments[i])] = {.base = Aliases::Base::argument, .index = i};
    }
    for (size_t i = 0; i < state.size(); ++i) {
      known_[identity_of(state[i].tensor)] = {.base = Aliases::Base::state, .index = i};
    }
    // Its memory will hold the replacement.
    for (const auto& [index, next] : result.replaced)
      known_.erase(identity_of(state[index].tensor));
    for (const at::Tensor& tensor : result.outputs) {
      families_[identity_of(tensor.is_view() ? at::Tensor(tensor._base()) : tensor)].insert(
          identity_of(tensor));
    }
  }

  Aliases::Returned find(const at::Tensor& tensor) {
    if (known_.contains(identity_of(tensor)) || !dispatch::is_strided_view(tensor)) {
      return whole(tensor);
    }
    const at::Tensor base(tensor._base());
    if (!known_.contains(identity_of(base)) && families_.at(identity_of(base)).size() == 1) {
      return whole(tensor);
    }
    Aliases::Returned view = whole(base);
    view.view = TensorType::of(tensor).at_offset(tensor.storage_offset() - base.storage_offset());
    return view;
  }

  Tensors outputs;

 private:
  Aliases::Returned whole(const at::Tensor& tensor) {
    const auto [place, is_new] =
        known_.try_emplace(identity_of(tensor), Aliases::Returned{.index = outputs.size()});
    if (is_new) outputs.push_back(tensor);
    return place->second;
  }

  std::unordered_map<const void*, Aliases::Returned> known_;
  std::unordered_map<const void*, std::unordered_set<const void*>> families_;  // by base
};

graph::Result run_in_same_modes(const graph::Subject& subject, const Tensors& arguments) {
  const c10::AutoGradMode restore(c10::GradMode::is_enabled());
  const std::string modes = dispatch::describe_modes();
  graph::Result result = subject.run(arguments);
  if (dispatch::describe_modes() != modes) {
    fail<CaptureError>("it leaves grad mode, autocast or the default dtype changed, and a graph ",
                       "would not do so again. Change them outside it, or in a with block.");
  }
  return result;
}

}  // namespace

graph::Result run_without_aliases(const graph::Subject& subject, const Tensors& arguments) {
  Tensors given;
  std::vector<std::tuple<TensorType, c10::Storage, const void*>> before;
  for (const at::Tensor& tensor : arguments) {
    given.push_back(tensor.requires_grad() ? dispatch::writable_alias(tensor) : tensor);
    before.emplace_back(TensorType::of(tensor), tensor.storage(), given.back().grad_fn().get());
  }
  graph::Result result = run_in_same_modes(subject, given);
  auto aliases = std::make_shared<Aliases>(Aliases{.structure = std::move(result.structure)});
  Bases bases(given, subject.state, result);
  for (const at::Tensor& tensor : result.outputs) aliases->returned.push_back(bases.find(tensor));
  for (size_t i = 0; i < given.size(); ++i) {
    const auto& [type, storage, history] = before[i];
    if (TensorType::of(given[i]) != type) {
      fail<CaptureError>("it changes an argument from ", type, " to ", TensorType::of(given[i]),
                         " in place. Use the operator without the underscore.");
    }
    if (given[i].storage().unsafeGetStorageImpl() != storage.unsafeGetStorageImpl()) {
      fail<CaptureError>("it gives an argument other memory, by set_ or .data. Use copy_.");
    }
    aliases->written.emplace_back();
    if (given[i].grad_fn().get() == history || !given[i].requires_grad()) continue;
    aliases->written.back() = bases.outputs.size();
    bases.outputs.push_back(given[i]);
  }
  result.outputs = std::move(bases.outputs);
  result.structure = std::move(aliases);
  return result;
}

Tensors Aliases::restore(const Tensors& arguments, const std::vector<graph::NamedTensor>& state,
                         const Tensors& outputs) const {
  Tensors tensors;
  tensors.reserve(returned.size());
  for (const auto& [base, index, view] : returned) {
    const at::Tensor& whole = base == Base::state
                                  ? state[index].tensor
                                  : (base == Base::argument ? arguments : outputs)[index];
    tensors.push_back(
        view ? whole.as_strided(view->sizes, view->strides, whole.storage_offset() + view->offset)
             : whole);
  }
  return tensors;
}

}  // namespace headrace::compile
