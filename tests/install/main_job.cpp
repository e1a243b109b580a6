// Runs a step of compiled stages, and fails unless the gradients are plain LibTorch's.
#include <ATen/Context.h>
#include <ATen/ops/allclose.h>
#include <ATen/ops/randn.h>
#include <torch/nn/module.h>

#include <iostream>
#include <memory>

#include "headrace/headrace.h"

namespace {

struct Net : torch::nn::Module {
  at::Tensor first = register_parameter("first", at::randn({8, 8}));
  at::Tensor second = register_parameter("second", at::randn({8, 8}));

  [[nodiscard]] at::Tensor forward(const at::Tensor& x) const {
    return x.mm(first).tanh().mm(second);
  }
};

at::Tensor squared_error(const at::Tensor& output, const at::Tensor& target) {
  return (output - target).square().mean();
}

}  // namespace

int main() {  // NOLINT(bugprone-exception-escape): that fails the trial too
  at::manual_seed(0);
  const auto net = std::make_shared<Net>();
  const at::Tensor x = at::randn({16, 8});
  const at::Tensor y = at::randn({16, 8});
  squared_error(net->forward(x), y).backward();
  const at::Tensor first = net->first.grad();
  const at::Tensor second = net->second.grad();
  net->zero_grad();

  headrace::Pipeline pipe(net, squared_error, {.ranks = 2, .microbatches = 4});
  pipe.step({x}, y);
  const bool same = at::allclose(net->first.grad(), first, 1e-4, 1e-5) &&
                    at::allclose(net->second.grad(), second, 1e-4, 1e-5);
  std::cout << (same ? "the same gradients\n" : "other gradients\n");
  return same ? 0 : 1;
}
