// Pipelines whose ranks each have a model of their own, and the buckets of their replicas.
#include <gtest/gtest.h>
#include <torch/nn.h>

#include <atomic>

#include "headrace/comm/mesh.h"
#include "headrace/comm/message.h"
#include "headrace/pipeline/pipeline.h"
#include "headrace/runtime/buckets.h"

namespace headrace::pipeline {
namespace {

struct MergeImpl : torch::nn::Module {
  at::Tensor forward(std::tuple<at::Tensor, at::Tensor> pair) {
    return out(std::get<0>(pair)) + std::get<1>(pair);
  }

  torch::nn::Linear out = register_module("out", torch::nn::Linear(6, 6));
};

struct SplitImpl : torch::nn::Module {
  // NOLINTNEXTLINE(readability-convert-member-functions-to-static): Sequential needs a member
  std::tuple<at::Tensor, at::Tensor> forward(at::Tensor x) { return {x.tanh(), std::move(x)}; }
};

torch::nn::Sequential forked_model(uint64_t seed) {
  torch::manual_seed(seed);
  torch::nn::Sequential model(torch::nn::Linear(6, 6), std::make_shared<SplitImpl>(),
                              std::make_shared<MergeImpl>());
  return model;
}

at::Tensor squared_error(const at::Tensor& output, const at::Tensor& target) {
  return at::mse_loss(output, target);
}

class AcrossRanks : public ::testing::TestWithParam<bool> {};

TEST_P(AcrossRanks, ReplicasOfAPipelineGiveTheWholeBatchsGradients) {
  auto plain = forked_model(0);
  const at::Tensor x = at::randn({10, 6});
  const at::Tensor y = at::randn({10, 6});
  const at::Tensor expected = squared_error(plain->forward(x), y);
  expected.backward();
  // The second replica starts from other values.
  const std::vector models{forked_model(0), forked_model(1), forked_model(0), forked_model(1)};
  std::atomic<size_t> held = 0;
  spawn(4, [&](int rank) {
    const Mesh mesh({2, 2}, {"pp", "dp"});
    Pipeline pipe(models[rank], squared_error,
                  {.mesh = mesh, .split = {"2"}, .compile = GetParam()});
    EXPECT_THROW(std::ignore = pipe.parameters(), Error);
    const auto rows = [&](const at::Tensor& all) {
      return all.split_with_sizes({7, 3})[mesh["dp"].group().rank()];
    };
    EXPECT_TRUE(at::allclose(pipe.step({rows(x)}, rows(y)), expected));
    for (const auto& [name, parameter] : pipe.named_parameters()) {
      EXPECT_TRUE(
          at::allclose(parameter.grad(), plain->named_parameters()[name].grad(), 1e-4, 1e-6))
          << name;
      ++held;
    }
    EXPECT_EQ(mesh.group().broadcast(at::tensor(rank + 5)).item<int>(), 5);
  });
  EXPECT_EQ(held, 2 * plain->parameters().size());
}

INSTANTIATE_TEST_SUITE_P(CompiledAndEager, AcrossRanks, ::testing::Bool());

TEST(Buckets, SumInPlaceAndLeaveOutWhatNoReplicaHas) {
  spawn(2, [](int rank) {
    const graph::Tensors parameters{at::zeros({3}), at::zeros({5}), at::zeros({100'000})};
    runtime::GradientBuffers buffers;
    runtime::Gradients gradients(buffers);
    const auto replicas = Group::world()->communicator();
    compile::Arena arena;
    runtime::Buckets buckets(*replicas,
                             {{parameters[0], nullptr, true},
                              {parameters[1], nullptr, true},
                              {parameters[2], nullptr, true}},
                             arena);
    std::vector<schedule::Use> uses;
    for (const size_t entry : {2, 1, 0})
      uses.push_back({.payload = buckets.gradient(entry).value()});
    buckets.expect(uses, 0, &gradients);
    buckets.begin({});
    const at::Tensor sum = gradients.accumulator(parameters[2], 0, 0, c10::kCPU)->sum;
    for (int i = 2; i > rank; --i) {
      gradients.add(parameters[i], 0, 0, at::full_like(parameters[i], rank + 1));
      buckets.note_term(i);
    }
    buckets.finish();
    buckets.hand_back(comm::exchange(*replicas, {{.tensors = {buckets.lacking()}}}));
    EXPECT_TRUE(sum.eq(3).all().item<bool>());
    EXPECT_TRUE(gradients.take(parameters[1]).equal(at::ones({5})));
    EXPECT_FALSE(gradients.take(parameters[0]).defined());
  });
}

}  // namespace
}  // namespace headrace::pipeline
