#include "headrace/pipeline/eager/probe.h"

#include <c10/core/GradMode.h>

#include <algorithm>

#include "headrace/dispatch/copies.h"
#include "headrace/dispatch/random.h"
#include "headrace/graph/relocation.h"
#include "headrace/pipeline/microbatch.h"
#include "headrace/pipeline/stash.h"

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

OutputShapes probe_outputs(const Call& call, const detail::Chain& chain, int64_t rows,
                           const Settings& settings) {
  const c10::NoGradGuard no_grad;
  const dispatch::GeneratorRewind rewind(dispatch::default_generator());
  const auto device = settings.devices.empty() ? std::nullopt : std::optional(settings.devices[0]);
  const graph::Relocation relocation(call.subject.state, device, dispatch::Twin::copy);
  graph::Tensors arguments = first_rows(call, rows);
  for (at::Tensor& argument : arguments) {
    argument = dispatch::bring_to(argument.clone(), device.value_or(argument.device()));
  }
  const Stash stash;
  OutputShapes shapes{.rows = rows};
  const detail::Value value = chain.run(0, chain.layers.size(), {.tensors = arguments});
  for (const at::Tensor& output : value.tensors) {
    if (output.defined()) shapes.sizes.emplace_back(output.sizes());
  }
  return shapes;
}

}  // namespace headrace::pipeline
