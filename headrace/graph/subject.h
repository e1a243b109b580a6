// A model as capture sees it, whatever its language, and what it may call while being captured.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace headrace::graph {

struct NamedTensor {
  std::string name;
  at::Tensor tensor;
};

/// What one run of the model gave and did.
struct Result {
  std::vector<at::Tensor> outputs;
  /// Whatever the caller needs to rebuild the model's own output from those tensors.
  std::shared_ptr<const void> structure;
  /// Entries of the state that the model replaced with another tensor of the same shape, and that
  /// the front end has put back. That is for graphs that run again without the model's code.
  std::vector<std::pair<size_t, at::Tensor>> replaced;
};

struct Subject {
  std::vector<NamedTensor> state;  // the parameters, then the buffers
  size_t parameters = 0;
  std::function<Result(const std::vector<at::Tensor>&)> run;
  /// Frees what `run` has left behind that nothing can reach.
  std::function<void()> collect_garbage = [] {};
  /// Takes back what `run` has done to the model's numbers and tensors, before it runs again.
  std::function<void()> rewind = [] {};
  /// The line of the model's code that is running, as "model.py:12". Empty if unknown.
  std::function<std::string()> locate = [] { return std::string(); };
};

/// Notes that the forward pass has reached a submodule, or with no name a `pipe_split()`. Does
/// nothing outside a capture.
void mark(std::string name);

/// The real contents of a tensor of the running capture. `reason` says who asked.
at::Tensor reveal(const at::Tensor& tensor, const std::string& reason);

/// Whether a tensor of the running capture was computed from the arguments.
bool follows_batch(const at::Tensor& tensor);

}  // namespace headrace::graph
