// Eager stages, skips and split backward passes on torch::nn::Sequential, against plain autograd.
#include <gmock/gmock.h>
#include <torch/nn.h>

#include "headrace/headrace.h"
#include "tests/support/compare.h"
#include "tests/support/models.h"

namespace headrace::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

torch::nn::Linear square_layer() {
  torch::nn::Linear layer(Net::kWidth, Net::kWidth);
  return layer;
}

at::Tensor mean_square(const at::Tensor& output, const at::Tensor& target) {
  return at::mse_loss(output, target);
}

// NOLINTNEXTLINE(misc-multiple-inheritance): as Skippable is meant to be used
struct Encoder : torch::nn::Module, Skippable {
  Encoder() : Skippable({.stash = {"skip"}}) {}
  at::Tensor forward(const at::Tensor& x) {
    stash("skip", x.sin());
    return linear(x);
  }
  torch::nn::Linear linear = register_module("linear", square_layer());
};

// NOLINTNEXTLINE(misc-multiple-inheritance): as Skippable is meant to be used
struct Decoder : torch::nn::Module, Skippable {
  Decoder() : Skippable({.pop = {"skip"}}) {}
  at::Tensor forward(const at::Tensor& x) { return linear(x) * pop("skip"); }
  torch::nn::Linear linear = register_module("linear", square_layer());
};

using Routed = std::tuple<at::Tensor, at::Tensor>;

// Reads a value that depends on a weight.
struct Router : torch::nn::Module {
  Routed forward(const at::Tensor& x) {
    const at::Tensor y = linear(x);
    return {linear->weight.sum().item<double>() > 0 ? y : y.cos(), y > 0};
  }
  torch::nn::Linear linear = register_module("linear", square_layer());
};

struct Masker : torch::nn::Module {
  // NOLINTNEXTLINE(readability-convert-member-functions-to-static): Sequential needs a member
  at::Tensor forward(const Routed& routed) { return std::get<0>(routed) * std::get<1>(routed); }
};

torch::nn::Sequential make_u_net() {
  torch::manual_seed(0);
  const auto outer = std::pair(std::make_shared<Encoder>(), std::make_shared<Decoder>());
  const Namespace scope;
  outer.first->isolate(scope);
  outer.second->isolate(scope);
  torch::nn::Sequential model(square_layer(), outer.first, Encoder(), Router(), Masker(), Decoder(),
                              outer.second);
  return model;
}

void expect_unsplit_step(Pipeline& pipe, torch::nn::Sequential model) {
  const at::Tensor x = random_rows(10);
  const at::Tensor y = random_rows(10);
  expect_same_step(
      *model, [&] { return mean_square(model->forward(x), y); }, [&] { return pipe.step({x}, y); });
}

TEST(EagerStages, SkipsAndTuplesCrossStagesUnderEachSchedule) {
  const torch::nn::Sequential model = make_u_net();
  for (const char* schedule : {"1f1b", "zb-h1", "auto"}) {
    for (const char* checkpoint : {"never", "except_last"}) {
      Pipeline pipe(model, mean_square,
                    {.ranks = 4,
                     .split = {"2", "4", "6"},
                     .schedule = schedule,
                     .compile = false,
                     .checkpoint = checkpoint});
      expect_unsplit_step(pipe, model);
      pipe.verify({random_rows(8)}, random_rows(8));
    }
  }
}

TEST(EagerStages, TheOutputIsDifferentiable) {
  torch::nn::Sequential model = make_u_net();
  Pipeline pipe(model, nullptr, {.compile = false});
  const at::Tensor x = random_rows(8);
  expect_same_step(
      *model, [&] { return model->forward(x).norm(); },
      [&] {
        at::Tensor norm = pipe(x).norm();
        norm.backward();
        return norm;
      });
}

TEST(EagerStages, ASequentialThatCannotBeCapturedFallsBackWithOneWarning) {
  std::vector<std::string> warnings;
  const WarningHandler outer =
      set_warning_handler([&](const std::string& message) { warnings.push_back(message); });
  torch::nn::Sequential model = make_u_net();
  model->push_back(torch::nn::Functional(
      [](const at::Tensor& x) { return x * static_cast<int>(x.const_data_ptr() != nullptr); }));
  Pipeline pipe(model, mean_square);
  expect_unsplit_step(pipe, model);
  expect_unsplit_step(pipe, model);
  set_warning_handler(outer);
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("will run eagerly")));
}

TEST(EagerStages, RefuseAModelWithAForwardOfItsOwn) {
  Pipeline pipe(Net::make(2), mean_square, {.compile = false});
  EXPECT_THAT([&] { pipe.step({random_rows(8)}, random_rows(8)); },
              ThrowsMessage<ArgumentError>(HasSubstr("it has a forward of its own")));
}

TEST(Skips, AreCheckedAndLaidOut) {
  const std::vector partitions{torch::nn::Sequential(Encoder()),
                               torch::nn::Sequential(square_layer()),
                               torch::nn::Sequential(Decoder())};
  const SkipLayout layout = inspect_skip_layout(partitions);
  EXPECT_THAT(layout.copy_policy(1), ElementsAre());
  EXPECT_THAT(layout.copy_policy(2),
              ElementsAre(SkipRoute{.source = 0, .destination = 2, .skip = {.name = "skip"}}));
  verify_skippables(make_u_net());
  EXPECT_THAT([&] { verify_skippables(partitions[2]); },
              ThrowsMessage<SkipError>(
                  HasSubstr("'0' declared 'skip' as poppable but it was not stashed")));
}

TEST(StageBackward, HalvesGiveWhatTheWholeDoes) {
  torch::nn::Sequential model = make_u_net();
  const at::Tensor x = random_rows(4).requires_grad_();
  const std::vector<at::Tensor> expected = stage_backward({model->forward(x).sum()}, {}, {x});
  const Snapshot whole = gradients_of(*model);
  model->zero_grad();
  InputGradients half = stage_backward_input({model->forward(x).sum()}, {}, {x});
  EXPECT_TRUE(is_close(half.gradients.at(0), expected.at(0)));
  for (const at::Tensor& weight : model->parameters()) EXPECT_FALSE(weight.grad().defined());
  stage_backward_weight(model->parameters(), half.rest);
  expect_same(gradients_of(*model), whole);
  model->zero_grad();
  model->forward(x).sum().backward();
  expect_same(whole, gradients_of(*model));
}

}  // namespace
}  // namespace headrace::testing
