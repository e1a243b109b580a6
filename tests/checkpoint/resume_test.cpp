// The public interface, with the optimizers of torch::optim.
#include <torch/nn.h>
#include <torch/optim.h>

#include "headrace/checkpoint/plain.h"
#include "headrace/pipeline/pipeline.h"
#include "support.h"

namespace headrace::checkpoint {
namespace {

namespace nn = torch::nn;
namespace optim = torch::optim;

using MakeOptimizer =
    std::function<std::unique_ptr<optim::Optimizer>(std::vector<at::Tensor>, bool is_tuned)>;

template <class Class, class Options>
MakeOptimizer maker(const Options& tuned) {
  return [tuned](const std::vector<at::Tensor>& parameters, bool is_tuned) {
    return std::make_unique<Class>(parameters, is_tuned ? tuned : Options(1.0));
  };
}

nn::Sequential four_layers() {
  nn::Sequential model;
  for (int i = 0; i < 4; ++i) {
    model->push_back(nn::Linear(4, 4));
    model->push_back(nn::Tanh());
  }
  return model;
}

at::Tensor squared_error(const at::Tensor& output, const at::Tensor& target) {
  return torch::mse_loss(output, target);
}

Pipeline pipeline_on(const nn::Sequential& model, int ranks) {
  return {model,
          squared_error,
          {.ranks = ranks, .microbatches = 4, .schedule = "1f1b", .compile = false}};
}

at::Tensor three_losses(optim::Optimizer& optimizer,
                        const std::function<at::Tensor(const at::Tensor&)>& step) {
  std::vector<at::Tensor> losses;
  for (int i = 0; i < 3; ++i) {
    optimizer.zero_grad();
    losses.push_back(step(torch::randn({8, 4})));
    optimizer.step();
  }
  return torch::stack(losses);
}

at::Tensor three_losses(optim::Optimizer& optimizer, Pipeline& pipe) {
  return three_losses(optimizer, [&](const at::Tensor& x) { return pipe.step({x}, x); });
}

class CheckpointResume : public InFolder {
 protected:
  void expect_same_losses(const MakeOptimizer& make) {
    torch::manual_seed(0);
    Pipeline four = pipeline_on(four_layers(), 4);
    auto optimizer = make(four.parameters(), true);
    three_losses(*optimizer, four);
    four.save(folder, *optimizer);
    const at::Tensor expected = three_losses(*optimizer, four);

    Pipeline two = pipeline_on(four_layers(), 2);
    optimizer = make(two.parameters(), false);
    EXPECT_EQ(two.load(folder, *optimizer), 3);
    EXPECT_TRUE(three_losses(*optimizer, two).allclose(expected));
    EXPECT_EQ(two.steps(), 6);

    nn::Sequential plain = four_layers();
    optimizer = make(plain->parameters(), false);
    EXPECT_EQ(headrace::load(folder, plain, *optimizer), 3);
    const auto plain_step = [&](const at::Tensor& x) {
      at::Tensor loss = squared_error(plain->forward(x), x);
      loss.backward();
      return loss;
    };
    EXPECT_TRUE(three_losses(*optimizer, plain_step).allclose(expected));
  }
};

TEST_F(CheckpointResume, Sgd) {
  expect_same_losses(maker<optim::SGD>(optim::SGDOptions(0.1)));
  expect_same_losses(maker<optim::SGD>(optim::SGDOptions(0.1).momentum(0.9).nesterov(true)));
}

TEST_F(CheckpointResume, Adam) {
  expect_same_losses(maker<optim::Adam>(optim::AdamOptions(0.05).betas({0.5, 0.6}).amsgrad(true)));
  expect_same_losses(maker<optim::AdamW>(optim::AdamWOptions(0.05).weight_decay(0.5)));
}

TEST_F(CheckpointResume, RmspropAndAdagrad) {
  expect_same_losses(maker<optim::RMSprop>(optim::RMSpropOptions().momentum(0.5).centered(true)));
  expect_same_losses(maker<optim::Adagrad>(optim::AdagradOptions(0.1).lr_decay(0.5)));
}

TEST_F(CheckpointResume, ABackgroundSaveHoldsTheStateAtItsCall) {
  Pipeline pipe = pipeline_on(four_layers(), 2);
  optim::Adam optimizer(pipe.parameters());
  three_losses(optimizer, pipe);
  pipe.save_in_background(folder, &optimizer);
  const at::Tensor expected = three_losses(optimizer, pipe);
  pipe.finish_save();
  EXPECT_EQ(pipe.load(folder, optimizer), 3);
  EXPECT_TRUE(three_losses(optimizer, pipe).allclose(expected));
}

TEST_F(CheckpointResume, ExportedWeightsStartAnotherPipeline) {
  const nn::Sequential trained = four_layers();
  pipeline_on(trained, 4).export_weights(folder);
  Pipeline pipe(four_layers(), squared_error, {.ranks = 2, .weights = folder});
  const at::Tensor x = torch::randn({8, 4});
  EXPECT_TRUE(pipe.step({x}, x).allclose(squared_error(trained.ptr()->forward(x), x)));
}

TEST_F(CheckpointResume, AnotherOptimizerIsRefused) {
  Pipeline pipe = pipeline_on(four_layers(), 2);
  const optim::LBFGS optimizer(pipe.parameters());
  EXPECT_THAT([&] { pipe.save(folder, optimizer); },
              ::testing::ThrowsMessage<ArgumentError>(
                  ::testing::HasSubstr("Pipeline.save: the optimizer is a torch::optim::LBFGS")));
  pipe.save(folder);
  EXPECT_EQ(pipe.load(folder), 0);
}

// Python wrote it, from the model in tests/python/checkpoint_support.py.
TEST(CheckpointVersion1, OpensInCpp) {
  const auto model = std::make_shared<nn::Module>();
  const nn::Embedding embed = model->register_module("embed", nn::Embedding(5, 4));
  model->register_module("norm", nn::BatchNorm1d(4));
  const auto head = model->register_module("head", std::make_shared<nn::Module>());
  head->register_parameter("weight", embed->weight);
  optim::Adam optimizer({embed->weight, head->register_parameter("bias", torch::zeros(5))});

  const auto folder = std::filesystem::path(__FILE__).replace_filename("version1");
  EXPECT_EQ(headrace::load(folder, model, optimizer), 2);
  EXPECT_TRUE(embed->weight.flatten().equal(torch::arange(20.0)));
  const auto& options = dynamic_cast<optim::AdamOptions&>(optimizer.param_groups()[0].options());
  EXPECT_EQ(options.betas(), std::tuple(0.5, 0.75));
  const auto& state = dynamic_cast<optim::AdamParamState&>(
      *optimizer.state().at(embed->weight.unsafeGetTensorImpl()));
  EXPECT_EQ(state.step(), 2);
  EXPECT_TRUE(state.exp_avg().equal(-embed->weight));
}

}  // namespace
}  // namespace headrace::checkpoint
