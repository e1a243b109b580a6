// One capture of a model, which serves the calls whose types and guards match. A pipeline compiles
// it into stages, and a compiled function into a forward and a backward pass.
#pragma once

#include <utility>

#include "headrace/graph/capture.h"

namespace headrace::compile {

class Variant {
 public:
  Variant(const Variant&) = delete;
  Variant& operator=(const Variant&) = delete;

  [[nodiscard]] const graph::Capture& capture() const { return capture_; }
  [[nodiscard]] bool is_random() const { return is_random_; }

 protected:
  explicit Variant(graph::Capture capture)
      : capture_(std::move(capture)), is_random_(capture_.is_random()) {}
  ~Variant() = default;

  graph::Capture capture_;

 private:
  bool is_random_;
};

}  // namespace headrace::compile
