#include "tests/support/compare.h"

namespace headrace::testing {

::testing::AssertionResult is_close(const at::Tensor& actual, const at::Tensor& expected,
                                    double tolerance) {
  if (actual.defined() != expected.defined()) {
    return ::testing::AssertionFailure() << "only one of the two is defined";
  }
  if (!actual.defined()) return ::testing::AssertionSuccess();
  if (actual.sizes() != expected.sizes() || actual.dtype() != expected.dtype()) {
    return ::testing::AssertionFailure() << actual.toString() << actual.sizes() << " is not "
                                         << expected.toString() << expected.sizes();
  }
  const at::Tensor exact = expected.to(at::kDouble);
  const auto error = (actual.to(at::kDouble) - exact).norm().item<double>();
  const auto size = exact.norm().item<double>();
  if (error <= tolerance * size) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "an error of " << error << " in a norm of " << size;
}

Snapshot gradients_of(const torch::nn::Module& model) {
  Snapshot gradients;
  for (const auto& item : model.named_parameters()) {
    gradients[item.key()] = item->grad().defined() ? item->grad().clone() : at::Tensor();
  }
  return gradients;
}

void expect_same(const Snapshot& actual, const Snapshot& expected, double tolerance) {
  ASSERT_EQ(actual.size(), expected.size());
  for (const auto& [name, tensor] : expected) {
    EXPECT_TRUE(is_close(actual.at(name), tensor, tolerance)) << name;
  }
}

void expect_same_step(torch::nn::Module& model, const std::function<at::Tensor()>& plain,
                      const std::function<at::Tensor()>& pipelined) {
  model.zero_grad();
  const at::Tensor loss = plain();
  loss.backward();
  const Snapshot expected = gradients_of(model);
  model.zero_grad();
  EXPECT_TRUE(is_close(pipelined(), loss.detach()));
  expect_same(gradients_of(model), expected);
}

}  // namespace headrace::testing
