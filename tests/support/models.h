// A small model whose forward pass each test writes itself, and captures of it.
#pragma once

#include <torch/nn.h>

#include <functional>
#include <memory>
#include <vector>

#include "headrace/graph/capture.h"

namespace headrace::testing {

/// Square linear layers, named "l0", "l1", ...
class Net : public torch::nn::Module {
 public:
  using Forward = std::function<at::Tensor(Net&, at::Tensor)>;
  static constexpr int64_t kWidth = 8;

  /// Seeds the default generator. By default each layer is followed by tanh.
  static std::shared_ptr<Net> make(int layers, Forward forward = {});

  at::Tensor layer(int index, const at::Tensor& x) { return layers_[index](x); }
  at::Tensor weight(int index) { return layers_[index]->weight; }
  at::Tensor forward(at::Tensor x);

 private:
  std::vector<torch::nn::Linear> layers_;
  Forward forward_;
};

inline at::Tensor random_rows(int64_t rows) { return torch::randn({rows, Net::kWidth}); }

/// Of a net that returns its loss, cleaned up. The argument is named "x".
graph::Capture capture_of(Net& net, const at::Tensor& x);

}  // namespace headrace::testing
