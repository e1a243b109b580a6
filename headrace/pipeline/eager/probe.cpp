#include "headrace/pipeline/eager/probe.h"

#include <algorithm>

namespace headrace::pipeline {

std::vector<bool> find_followers(const std::vector<Outputs>& microbatches) {
  const Outputs& first = microbatches[0];
  std::vector<bool> follows;
  for (const Output& output : first.tensors) {
    const size_t index = follows.size();
    const auto differs = [&](const Outputs& each) {
      return index >= each.tensors.size() || !each.tensors[index].tensor.equal(output.tensor);
    };
    // A model's only output is not taken for a constant, though the rows may all be alike.
    follows.push_back((first.tensors.size() == 1 && output.tensor.dim() > 0) ||
                      (output.tensor.dim() == 0 && output.requires_grad) ||
                      std::ranges::any_of(microbatches, differs));
  }
  return follows;
}

}  // namespace headrace::pipeline
