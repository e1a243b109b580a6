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
  /// Entries of the state that the model replaced with another tensor of the same shape.
  std::vector<std::pair<size_t, at::Tensor>> replaced;
  /// Attributes in which it left other tensors, which `Subject::release` takes out.
  std::vector<std::string> kept;
  /// False if it changed something that a replay would not, such as a Python counter.
  bool repeatable = true;
};

struct Subject {
  std::vector<NamedTensor> state;  // the parameters, then the buffers
  size_t parameters = 0;
  std::function<Result(const std::vector<at::Tensor>&)> run;
  /// Drops the references to tensors that `run` left behind. `thorough` asks for a garbage
  /// collection too.
  std::function<void(bool thorough)> release = [](bool /*thorough*/) {};
  /// Whether a capture follows how a loss of sharded tensors reduces, which may take a collective.
  bool counts_sharded_targets = false;
};

/// Notes that the forward pass has reached a submodule, or with no name a `pipe_split()`. Does
/// nothing outside a capture.
void mark(std::string name);

/// The real contents of a tensor of the running capture, which then holds only while they stay
/// the same. `reason` says who asked.
at::Tensor reveal(const at::Tensor& tensor, const std::string& reason);

/// Whether a tensor of the running capture was computed from the batch or the model's state.
bool varies(const at::Tensor& tensor);

}  // namespace headrace::graph
