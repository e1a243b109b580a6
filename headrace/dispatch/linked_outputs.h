// A compiled function is one node to autograd. If it computes one output from another, the
// gradient that flows between the two stays inside, where no hook and no autograd.grad sees it.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace headrace::dispatch {

struct OutputLink {
  size_t output = 0;
  std::vector<size_t> sources;  // the outputs that it is computed from, with none in between
};

/// For the outputs of the original function: those at either end of a link, sources first.
std::vector<OutputLink> find_links(const std::vector<at::Tensor>& outputs,
                                   const std::vector<at::Tensor>& arguments);

/// For those of the compiled one. A backward pass then throws if it would show only a part of an
/// output's gradient.
void guard_links(const std::vector<at::Tensor>& outputs, const std::vector<OutputLink>& links);

}  // namespace headrace::dispatch
