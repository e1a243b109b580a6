// One capture of a model, compiled: it serves the micro-batches whose types and guards match.
#pragma once

#include <array>
#include <vector>

#include "headrace/compile/program.h"

namespace headrace::pipeline {

class Variant {
 public:
  struct Stage {
    compile::Program program;
    std::array<std::vector<int>, 3> senders;  // by pass
    std::array<std::vector<int>, 3> receivers;
  };

  Variant(graph::Capture capture, const graph::Cut& cut);
  Variant(const Variant&) = delete;
  Variant& operator=(const Variant&) = delete;
  ~Variant() = default;

  [[nodiscard]] const graph::Capture& capture() const { return capture_; }
  [[nodiscard]] const std::vector<Stage>& stages() const { return stages_; }
  [[nodiscard]] bool is_random() const { return is_random_; }

 private:
  graph::Capture capture_;
  std::vector<Stage> stages_;
  bool is_random_;
};

}  // namespace headrace::pipeline
