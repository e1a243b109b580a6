// The weights that one rank has cast to half precision during a call.
#pragma once

#include <map>
#include <memory>

#include "headrace/compile/step.h"

namespace headrace::compile {

/// They must not change while it lives. One thread uses it at a time.
class WeightCasts {
 public:
  at::Tensor get(const at::Tensor& weight, const graph::TensorType& type, Arena& arena);

 private:
  struct Entry {
    at::Tensor weight;  // held, so that no other takes its address
    at::Tensor cast;
  };
  std::multimap<const void*, Entry> by_address_;
};

/// For a node whose result `is_weight_cast`.
std::unique_ptr<Step> make_weight_cast(const graph::Graph& graph, const graph::Node& node);

}  // namespace headrace::compile
