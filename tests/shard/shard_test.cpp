// Sharded tensors, with no Python in the process.
#include "headrace/shard/shard.h"

#include <gmock/gmock.h>
#include <torch/nn.h>
#include <torch/optim/adamw.h>

#include "headrace/compile/compile.h"

namespace {

using headrace::Replicate;
using headrace::Shard;
using testing::HasSubstr;
using testing::ThrowsMessage;

torch::nn::Sequential two_layers_like(const std::vector<at::Tensor>& weights) {
  torch::nn::Sequential model(torch::nn::Linear(4, 7), torch::nn::Tanh(), torch::nn::Linear(7, 4));
  for (size_t i = 0; i < weights.size(); ++i) model->parameters()[i].set_data(weights[i].clone());
  return model;
}

template <class Forward>
void take_two_steps(const torch::nn::Sequential& model, const Forward& forward) {
  torch::optim::AdamW optimizer(model->parameters(), torch::optim::AdamWOptions(0.1).eps(1e-3));
  for (int step = 0; step < 2; ++step) {
    optimizer.zero_grad();
    forward().square().mean().backward();
    optimizer.step();
  }
}

TEST(Sharding, AModuleTrainsAsOnOneDevice) {
  const at::Tensor x = torch::randn({5, 4});
  const std::vector<at::Tensor> weights = two_layers_like({})->parameters();
  torch::nn::Sequential plain = two_layers_like(weights);
  take_two_steps(plain, [&] { return plain->forward(x); });
  for (const bool compiles : {false, true}) {
    headrace::spawn(4, [&](int /*rank*/) {
      const headrace::Mesh mesh({2, 2}, {"dp", "tp"});
      torch::nn::Sequential model = headrace::shard_module(
          two_layers_like(weights), mesh,
          {{"0.*", {Replicate(), Shard{0}}}, {"2.weight", {Replicate(), Shard{1}}}});
      const at::Tensor rows = headrace::distribute_tensor(x, mesh, {Shard{0}, Replicate()});
      const headrace::Compiled fast = headrace::compile(model);
      take_two_steps(model, [&] { return compiles ? fast(rows) : model->forward(rows); });
      for (size_t i = 0; i < weights.size(); ++i) {
        EXPECT_TRUE(headrace::full_tensor(model->parameters()[i])
                        .allclose(plain->parameters()[i], 0, 1e-4));
      }
    });
  }
}

TEST(Sharding, CountsCollectivesAndRefusesBadPlacements) {
  headrace::spawn(2, [](int /*rank*/) {
    const at::Tensor whole = torch::arange(12.).view({3, 4});
    const at::Tensor x = headrace::distribute_tensor(whole, headrace::Mesh({2}), {Shard{1}});
    const headrace::CollectiveCount count = headrace::count_collectives();
    const at::Tensor product = x.mm(x.t());
    EXPECT_EQ(headrace::placements(product), headrace::Placements{headrace::Partial()});
    EXPECT_EQ(count.total(), 0);
    EXPECT_TRUE(product.equal(whole.mm(whole.t())));
    EXPECT_EQ(count.counts().at("all_reduce"), 1);
    EXPECT_THAT([&] { headrace::redistribute(x, {Shard{2}}); },
                ThrowsMessage<headrace::ArgumentError>(HasSubstr("Shard(2) is out of range")));
  });
}

}  // namespace
