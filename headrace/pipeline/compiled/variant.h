// One capture of a model, compiled: it serves the micro-batches whose types and guards match.
#pragma once

#include <array>
#include <map>
#include <memory>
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

  /// The same, for a backward pass in which the outputs that are `unused` get no gradient.
  [[nodiscard]] const Variant& without(const std::vector<bool>& unused,
                                       const graph::Cut& cut) const;

 private:
  graph::Capture capture_;
  std::vector<Stage> stages_;
  bool is_random_;
  mutable std::map<std::vector<bool>, std::unique_ptr<const Variant>> narrowed_;
};

}  // namespace headrace::pipeline
