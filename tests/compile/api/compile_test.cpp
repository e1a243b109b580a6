// headrace::compile, through the public header alone.
#include <gmock/gmock.h>

#include "headrace/headrace.h"
#include "tests/support/compare.h"

namespace {

using headrace::testing::is_close;
using testing::HasSubstr;
using testing::ThrowsMessage;

at::Tensor cube(const at::Tensor& x) { return x * x * x; }

TEST(Compile, GivesAFunctionItsGradient) {
  const at::Tensor x = torch::randn({10}, torch::requires_grad());
  const headrace::Compiled fast = headrace::compile(cube);
  fast(x).sum().backward();
  EXPECT_TRUE(is_close(x.grad(), 3 * x * x));
  EXPECT_EQ(fast.explain({x}).saved_bytes, 40);
  const auto all = headrace::compile(cube, {.partition = "save-all"}).explain({x});
  EXPECT_EQ(all.backward.inputs.size(), 3);
  EXPECT_THAT(headrace::concat(all), HasSubstr("saved: 80 bytes"));
}

TEST(Compile, TakesAndReturnsSeveralTensors) {
  const at::Tensor x = torch::randn({4});
  const auto pair =
      headrace::compile([](const auto& a, const auto& b) { return std::tuple(a + b, a * b); });
  EXPECT_TRUE(is_close(pair.forward({x, x + 1}).at(1), x * (x + 1)));
  EXPECT_THAT([&] { pair(x, x); }, ThrowsMessage<headrace::ArgumentError>(HasSubstr("2 tensors")));
  EXPECT_THAT([&] { pair(x); }, ThrowsMessage<headrace::ArgumentError>(HasSubstr("1 tensor")));
  const auto joined =
      headrace::compile([](const std::vector<at::Tensor>& all) { return torch::cat(all); });
  EXPECT_TRUE(is_close(joined(x, x, x), x.repeat(3)));
}

TEST(Compile, SharesAModulesStateAndFollowsItsMode) {
  namespace nn = torch::nn;
  nn::Sequential model(nn::Linear(nn::LinearOptions(8, 8).bias(false)), nn::BatchNorm1d(8),
                       nn::GELU(), nn::Linear(8, 2));
  const headrace::Compiled fast = headrace::compile(model, {.memory_budget = 0.5});
  const at::Tensor x = torch::randn({16, 8});
  for (const bool training : {true, false}) {
    model->train(training);
    headrace::testing::expect_same_step(
        *model, [&] { return model->forward(x).square().sum(); },
        [&] {
          at::Tensor loss = fast(x).square().sum();
          loss.backward();
          return loss;
        });
  }
  EXPECT_EQ(model->named_buffers()["1.num_batches_tracked"].item<int64_t>(), 2);
}

TEST(Compile, RefusesBadOptionsAndWhatItCannotCapture) {
  EXPECT_THROW(headrace::compile(cube, {.memory_budget = 2}), headrace::ArgumentError);
  const auto peeking =
      headrace::compile([](const at::Tensor& x) { return x * x.accessor<float, 1>()[0]; });
  EXPECT_THAT([&] { peeking(torch::ones({1})); },
              ThrowsMessage<headrace::CaptureError>(HasSubstr("without calling an operator")));
}

TEST(Compile, AFunctionMayCallBackwardAndReadGradients) {
  const auto step_with = [](const at::Tensor& weight) {
    return [weight](const at::Tensor& x) {
      (weight * x).square().sum().backward();
      return x * weight.grad();
    };
  };
  const at::Tensor ours = torch::ones({3}, torch::requires_grad());
  const at::Tensor theirs = torch::ones({3}, torch::requires_grad());
  const auto compiled = headrace::compile(step_with(ours));
  for (int i = 1; i < 4; ++i) {
    const at::Tensor x = torch::arange(3.0) + i;
    EXPECT_TRUE(compiled(x).allclose(step_with(theirs)(x)));
    EXPECT_TRUE(ours.grad().allclose(theirs.grad()));
  }
}

TEST(Compile, FollowsABranchOnAWeight) {
  const at::Tensor weight = torch::ones({1}, torch::requires_grad());
  const auto branching =
      headrace::compile([&](const at::Tensor& x) { return weight.item<float>() > 0 ? x : -x; });
  EXPECT_EQ(branching(torch::ones({1})).item<float>(), 1);
  weight.detach().neg_();
  EXPECT_EQ(branching(torch::ones({1})).item<float>(), -1);
}

}  // namespace
