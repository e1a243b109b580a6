// Comparisons with plain autograd, tensor by tensor.
#pragma once

#include <gtest/gtest.h>
#include <torch/nn.h>

#include <functional>
#include <map>
#include <string>

namespace headrace::testing {

/// The same shape and dtype, and a relative error in norm of at most `tolerance`.
::testing::AssertionResult is_close(const at::Tensor& actual, const at::Tensor& expected,
                                    double tolerance = 1e-4);

using Snapshot = std::map<std::string, at::Tensor>;

/// Copies of the gradients, undefined where there is none.
Snapshot gradients_of(const torch::nn::Module& model);

void expect_same(const Snapshot& actual, const Snapshot& expected, double tolerance = 1e-4);

/// Runs `plain`, then backward, and `pipelined`, each from no gradients.
void expect_same_step(torch::nn::Module& model, const std::function<at::Tensor()>& plain,
                      const std::function<at::Tensor()>& pipelined);

}  // namespace headrace::testing
