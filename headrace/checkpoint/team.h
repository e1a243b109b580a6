// Who saves and loads what, so that a checkpoint knows nothing of stages or transports.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <string>
#include <vector>

namespace headrace::checkpoint {

/// One tensor of the model. Every rank lists them all, with the same names, shapes and dtypes.
struct Entry {
  std::vector<std::string> names;  // a tied weight has several
  at::Tensor tensor;               // may be on the meta device unless it is held
  bool is_held = true;             // this rank loads it and its optimizer state
  bool is_saved = true;            // this rank saves them, and no other does
  /// This rank holds pieces of them, and gathers those with the one that saves them.
  bool is_gathered = false;
};

/// The ranks that save or load together, in a folder that they all see. A rank that throws need do
/// nothing more: the others' next `sync` throws too.
struct Team {
  int rank = 0;
  int size = 1;
  /// Waits for every rank, and returns what each has said.
  std::function<std::vector<std::string>(const std::string& said)> sync =
      [](const std::string& said) { return std::vector{said}; };
};

}  // namespace headrace::checkpoint
