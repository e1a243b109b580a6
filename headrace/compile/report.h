// What a compiled function does for one kind of call.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>
#include <vector>

namespace headrace {

struct PassReport {
  /// Each as `%name: f32[4, 8]`. What is saved is an output of the forward pass, after the
  /// function's own, and an input of the backward pass, before the outputs' gradients.
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  /// The generated kernels, each with its operators.
  std::vector<std::string> kernels;
  /// Those and the calls to ATen, in the order in which they run.
  std::vector<std::string> steps;
};

struct CompileReport {
  PassReport forward;
  PassReport backward;  // empty if nothing requires grad
  /// Of the arguments and activations that are saved. Parameters and buffers do not count.
  int64_t saved_bytes = 0;
};

std::ostream& operator<<(std::ostream& out, const PassReport& report);
std::ostream& operator<<(std::ostream& out, const CompileReport& report);

}  // namespace headrace
