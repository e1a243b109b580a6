#include "headrace/compile/callable.h"

#include <unordered_set>

#include "headrace/graph/subject.h"

namespace headrace::detail {

NamedTensors without_repeats(NamedTensors tensors) {
  std::unordered_set<const void*> seen;
  std::erase_if(tensors, [&](const auto& entry) {
    return !seen.insert(entry.second.unsafeGetTensorImpl()).second;
  });
  return tensors;
}

graph::Subject subject_of(const Callable& callable) {
  graph::Subject subject;
  const auto add_state = [&](NamedTensors tensors) {
    for (auto& [name, tensor] : without_repeats(std::move(tensors))) {
      subject.state.push_back({.name = std::move(name), .tensor = std::move(tensor)});
    }
  };
  add_state(callable.parameters());
  subject.parameters = subject.state.size();
  add_state(callable.buffers());
  return subject;
}

}  // namespace headrace::detail
