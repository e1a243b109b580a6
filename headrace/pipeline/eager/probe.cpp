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
    follows.push_back(
        (first.tensors.size() == 1 && output.tensor.dim() > 0) ||
        LossShare{.rows = first.rows, .reduced = output.reduced}.has_term(Reduction::sum) ||
        std::ranges::any_of(microbatches, differs));
  }
  return follows;
}

bool needs_probe(const Gathered& gathered) {
  const Outputs& first = gathered.microbatches.front();
  if (gathered.microbatches.size() == 1 || first.rows != gathered.microbatches.back().rows)
    return false;
  for (size_t i = 0; i < first.tensors.size(); ++i) {
    const c10::IntArrayRef sizes = first.tensors[i].tensor.sizes();
    const bool is_lone_matrix =
        first.tensors.size() == 1 && sizes.size() == 2 && sizes[0] == first.rows;
    if (sizes.empty() || is_lone_matrix) continue;
    if (std::ranges::count(sizes, first.rows) != 1 || !gathered.follows_batch[i]) return true;
  }
  return false;
}

}  // namespace headrace::pipeline
