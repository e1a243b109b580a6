// Stages of both kinds on the simulated accelerator, against plain autograd on the CPU.
#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>
#include <torch/optim/sgd.h>

#include "headrace/comm/streams.h"
#include "tests/devices/twins.h"

namespace headrace::testing {
namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::HasSubstr;

// The parameter is `compile`.
// NOLINTNEXTLINE(misc-multiple-inheritance): GoogleTest's way to add a parameter
class Stages : public Simulated, public ::testing::WithParamInterface<bool> {
 protected:
  static PipelineOptions on(DeviceList devices, PipelineOptions options = {}) {
    options.devices = std::move(devices);
    options.microbatches = options.microbatches.value_or(4);
    options.compile = GetParam();
    return options;
  }

  // For a model of three layers.
  static PipelineOptions one_each(PipelineOptions options = {}) {
    options.split = {"1", "2"};
    return on({device(0), device(1), device(2)}, options);
  }

  // A capture that is refused would fall back to eager stages, with a warning.
  void SetUp() override {
    set_warning_handler([](const std::string& message) { ADD_FAILURE() << message; });
  }
};

INSTANTIATE_TEST_SUITE_P(Devices, Stages, ::testing::Bool(),
                         [](const auto& info) { return info.param ? "Compiled" : "Eager"; });

TEST_P(Stages, TiedWeightsSkipsAndNewShapesMatchUnderEachSchedule) {
  for (const char* schedule : {"gpipe", "1f1b", "zb-h1", "zb-v"}) {
    for (const char* checkpoint : {"never", "except_last"}) {
      SCOPED_TRACE(concat(schedule, ' ', checkpoint));
      Twins twins(
          transformer,
          on({device(1), device(0), device(2)}, {.schedule = schedule, .checkpoint = checkpoint}),
          next_token_loss);
      for (const int64_t rows : {8, 3}) {
        const Tensor tokens = torch::randint(kTokens, {2, rows, rows}, at::kLong);
        twins.step(tokens[0], tokens[1]);
      }
      EXPECT_EQ(twins.model->named_parameters()["5.table"].device(), device(1));
    }
  }
}

TEST_P(Stages, DevicesMayRepeatAndArgumentsMayBeAnywhere) {
  for (const DeviceList& devices :
       {DeviceList{device(1), device(1)}, DeviceList{c10::kCPU, c10::kCPU},
        DeviceList{device(0), device(1), device(0)}}) {
    Twins twins(mlp, on(devices, {.schedule = "1f1b"}));
    twins.model->to(device(2));
    twins.step();
    twins.step(random_rows(8).to(device(2)), random_rows(8).to(device(1)));
    EXPECT_EQ(twins.model->parameters().back().device(), devices.back());
  }
}

TEST_P(Stages, PlacementKeepsIdentitiesGradientsAndOptimizers) {
  Twins twins(mlp, on({device(0), device(1)}, {.schedule = "zb-v"}));
  const std::vector<Tensor> weights = twins.model->parameters();
  torch::optim::SGD optimizer(weights, 0.5);
  torch::optim::SGD plain_optimizer(twins.plain->parameters(), 0.5);
  const Tensor x = random_rows(8);
  for (nn::Sequential each : {twins.model, twins.plain}) each->forward(x).mean().backward();
  const Tensor gradient = weights[0].grad();
  twins.pipe.prepare({x}, x);
  EXPECT_TRUE(weights[0].grad().is_same(gradient));
  for (const StagePlan& stage : twins.pipe.plan().stages) {
    EXPECT_EQ(stage.device, device(stage.rank));
    for (const std::string& name : stage.parameters) {
      EXPECT_EQ(twins.model->named_parameters()[name].device(), stage.device) << name;
    }
  }
  EXPECT_THAT(concat(twins.pipe.plan()),
              AllOf(HasSubstr("rank  device  work"), HasSubstr("1   sim:1")));
  for (int i = 0; i < 3; ++i) {
    twins.step();
    for (torch::optim::SGD* each : {&optimizer, &plain_optimizer}) {
      each->step();
      each->zero_grad();
    }
  }
  twins.model->to(c10::kCPU);
  twins.step();
  EXPECT_EQ(weights[0].device(), device(0));
}

TEST_P(Stages, TensorsThatShareMemoryGoOnSharingIt) {
  const auto make = [] {
    const Parts parts{part(dense), part(dense), part([](Part& self, const Tensor& x) {
                        return dense(self, x) * self.extra;
                      })};
    parts[2]->extra = parts[2]->register_buffer("row", parts[1]->linear->weight.detach()[3]);
    return sequence(parts);
  };
  Twins twins(make, one_each());
  twins.step();
  for (const nn::Sequential& each : {twins.model, twins.plain})
    each->parameters()[2].detach().add_(1);
  twins.step();
  twins.step(5);
}

TEST_P(Stages, MessagesAreCopiedOnSideStreams) {
  Twins twins(around(dense), one_each());
  twins.step();  // with the dry run of eager stages
  EXPECT_THAT(simulator::take_report().hazards, ::testing::IsEmpty());
  twins.step();
  const simulator::Report report = simulator::take_report();
  EXPECT_EQ(report.side_copies, 4 * 2 * 2);
  EXPECT_THAT(report.hazards, ::testing::IsEmpty());
}

TEST_P(Stages, TheSimulatorSeesAMissingWaitOrRecord) {
  Twins twins(around(dense), one_each());
  simulator::set_defects({.ignores_waits = true});
  twins.step();
  EXPECT_THAT(simulator::take_report().hazards, Contains(HasSubstr("without waiting")));
  simulator::set_defects({.ignores_records = true});
  twins.step();
  EXPECT_THAT(simulator::take_report().hazards, Contains(HasSubstr("is freed while")));
}

TEST_P(Stages, TheCallersStreamsAreOrderedBeforeAndAfter) {
  const c10::StreamGuard first(comm::new_stream(device(0)));
  const c10::StreamGuard second(comm::new_stream(device(1)));
  Twins twins(mlp, on({device(0), device(1)}));
  for (int i = 0; i < 2; ++i) {
    twins.step(random_rows(8).to(device(0)).neg(), random_rows(8).to(device(1)).neg());
    for (const nn::Sequential& each : {twins.model, twins.plain}) {
      for (const Tensor& weight : each->parameters()) weight.detach().sub_(weight.grad());
    }
  }
}

TEST_P(Stages, WithRanksAloneTheModelStaysWhereItIs) {
  const c10::StreamGuard side(comm::new_stream(device(1)));
  const c10::DeviceGuard elsewhere(device(0));
  Twins twins(mlp, on({}, {.ranks = 3}));
  twins.model->to(device(1));
  twins.step(random_rows(8).to(device(1)).neg(), random_rows(8).to(device(1)).neg());
  for (const StagePlan& stage : twins.pipe.plan().stages) EXPECT_EQ(stage.device, device(1));
  Twins on_cpu(mlp, on({}, {.ranks = 2}));
  on_cpu.step();
  EXPECT_TRUE(on_cpu.model->parameters().back().is_cpu());
}

TEST_P(Stages, ADeviceWithNoIndexIsTheStagesOwn) {
  const auto shifted = [](Part& self, const Tensor& x) {
    const Tensor on_cpu = torch::arange(kWidth).mul(0.1);
    return dense(self, x) + on_cpu.to(x.device()) + torch::ones({kWidth}, x.device().type());
  };
  Twins(around(shifted), one_each()).step();
}

TEST_P(Stages, CallsAreDifferentiableAndInputsGetGradients) {
  for (const c10::Device where : {c10::Device(c10::kCPU), device(1)}) {
    Twins twins(mlp, on({device(0), device(1), device(2)}));
    const Tensor plain_x = random_rows(8).requires_grad_();
    twins.plain->forward(plain_x).square().mean().mul(2).backward();
    // The backward pass may run on a thread of autograd's, whose current streams are others.
    const c10::StreamGuard first(comm::new_stream(device(0)));
    const c10::StreamGuard second(comm::new_stream(device(1)));
    const Tensor x = plain_x.detach().to(where).requires_grad_();
    const Tensor output = twins.pipe(x);
    EXPECT_EQ(output.device(), where);
    output.square().mean().backward();
    twins.pipe.step({x}, torch::zeros_like(x));
    twins.expect_same_gradients();
    EXPECT_TRUE(is_close(x.grad().cpu(), plain_x.grad()));
  }
}

TEST_P(Stages, AFirstCallInInferenceModeLeavesTrainableWeights) {
  Twins twins(mlp, on({device(0), device(1)}));
  {
    const c10::InferenceMode inference;
    const Tensor x = random_rows(8);
    EXPECT_TRUE(is_close(twins.pipe(x), twins.plain->forward(x)));
  }
  twins.step();
}

TEST_P(Stages, ClippingAndVerifyingReachAllDevices) {
  Twins twins(transformer, on({device(0), device(1)}, {.schedule = "1f1b"}), next_token_loss);
  const Tensor tokens = torch::randint(kTokens, {8, 4}, at::kLong);
  twins.step(tokens, tokens);
  twins.pipe.verify({tokens}, tokens);
  EXPECT_EQ(twins.model->parameters().back().device(), device(1));
  const double norm =
      nn::utils::clip_grad_norm_(Pipeline(twins.plain, nullptr, {.ranks = 1}).parameters(), 0.01);
  EXPECT_NEAR(twins.pipe.clip_grad_norm(0.01).item<double>(), norm, 1e-4 * norm);
  twins.expect_same_gradients();

  Twins mixing(around([](Part& self, const Tensor& x) { return dense(self, x - x.mean(0)); }),
               one_each({.per_microbatch = true}));
  EXPECT_THAT([&] { mixing.pipe.verify({random_rows(8)}, random_rows(8)); },
              throws<Error>("differs from the unsplit model's"));
}

TEST_P(Stages, RunningStatisticsAreUpdatedAtHome) {
  const auto make = [] {
    return nn::Sequential(nn::Linear(kWidth, kWidth), nn::BatchNorm1d(kWidth),
                          nn::Linear(kWidth, kWidth));
  };
  for (const auto& [apart, deferred] : {std::pair(false, false), {true, false}, {true, true}}) {
    Twins twins(make, one_each({.deferred_batch_norm = deferred, .per_microbatch = apart}));
    for (const int64_t rows : {16, 12}) {
      const Tensor x = random_rows(rows);
      twins.pipe.step({x}, x);
      for (const Tensor& chunk : x.chunk(apart && !deferred ? 4 : 1)) twins.plain->forward(chunk);
    }
    for (const auto& buffer : twins.model->named_buffers()) {
      EXPECT_EQ(buffer->device(), device(1)) << buffer.key();
      EXPECT_TRUE(is_close(buffer->cpu(), twins.plain->named_buffers()[buffer.key()]))
          << buffer.key();
    }
  }
}

TEST_P(Stages, BranchesFollowABufferOnAnotherDevice) {
  const auto make = [] {
    const Parts parts{part(dense), part(dense), part([](Part& self, const Tensor& x) {
                        return self.extra.sum().item<double>() > 0 ? dense(self, x)
                                                                   : self.linear(x);
                      })};
    parts[2]->extra = parts[2]->register_buffer("switch", torch::ones({2}));
    return sequence(parts);
  };
  Twins twins(make, one_each());
  for (int i = 0; i < 3; ++i) {
    twins.step();
    for (const nn::Sequential& each : {twins.model, twins.plain}) each->buffers()[0].neg_();
  }
}

TEST_P(Stages, AWriteToAnArgumentReachesTheCallersTensor) {
  const auto rectifying = [](Part& self, const Tensor& x) { return dense(self, x.relu_()); };
  Twins twins([&] { return sequence({part(rectifying), part(dense), part(dense)}); }, one_each());
  const Tensor x = random_rows(8);
  const Tensor expected = x.relu();
  twins.step(x, random_rows(8));
  EXPECT_TRUE(x.equal(expected));
  EXPECT_THAT([&] { twins.pipe.step({x}, x); }, throws<Error>("shares memory"));
}

TEST_P(Stages, AFailedStepChangesNothingAndTheNextWorks) {
  Twins twins(transformer, on({device(0), device(1)}), next_token_loss);
  const Tensor tokens = torch::randint(kTokens, {8, 4}, at::kLong);
  twins.step(tokens, tokens);
  const Tensor unknown = tokens.clone();
  unknown[7].fill_(kTokens);
  EXPECT_THROW(twins.pipe.step({tokens}, unknown), c10::Error);
  simulator::set_defects({.has_memory_only_for_default_streams = true});
  EXPECT_THAT([&] { twins.pipe.step({tokens}, tokens); }, throws<c10::Error>("out of memory"));
  simulator::set_defects({});
  twins.expect_same_gradients();
  twins.step(tokens, tokens);
}

TEST_P(Stages, RandomNumbersDependOnTheSeedAlone) {
  const Maker make = around([](Part& self, const Tensor& x) {
    return at::dropout(dense(self, x), 0.5, true) + at::randn_like(x);
  });
  const auto gradient = [&](const PipelineOptions& options, int seed) {
    Twins twins(make, options);
    const Tensor x = random_rows(8);
    twins.pipe.verify({x}, x);
    torch::manual_seed(seed);
    twins.pipe.step({x}, x);
    return twins.model->parameters()[0].grad().cpu();
  };
  const Tensor first = gradient(one_each(), 1);
  EXPECT_TRUE(is_close(gradient(one_each({.checkpoint = "always"}), 1), first));
  EXPECT_TRUE(is_close(gradient(on({device(2)}), 1), first));
  EXPECT_FALSE(is_close(gradient(one_each(), 2), first));
}

TEST_P(Stages, ByDefaultEachGpuHasARank) {
  Twins twins(mlp, on({}));
  twins.step();
  EXPECT_EQ(twins.pipe.plan().schedule.ranks(), simulator::kDevices);
  for (const StagePlan& stage : twins.pipe.plan().stages)
    EXPECT_EQ(stage.device, device(stage.rank));
  Twins small([] { return sequence({part(dense)}); }, on({}));
  EXPECT_THAT([&] { small.step(); },
              throws<ArgumentError>("GPUs, sim:0, sim:1, sim:2. To choose others, pass devices."));
  EXPECT_TRUE(small.model->parameters()[0].is_cpu());
}

TEST_F(Devices, PlacingTheWeightsCausesNoSecondCapture) {
  int runs = 0;
  const nn::Sequential model = around([&](Part& self, const Tensor& x) {
    ++runs;
    return dense(self, x);
  })();
  Pipeline pipe(model, mse, {.microbatches = 4, .is_static = true});
  for (int i = 0; i < 3; ++i) pipe.step({random_rows(8)}, random_rows(8));
  EXPECT_EQ(runs, 1);
}

TEST_F(Devices, BadListsAreRefused) {
  const auto make = [](const PipelineOptions& options) {
    return [options] { Pipeline(mlp(), mse, options); };
  };
  EXPECT_THAT(make({.devices = {device(0), device(3)}}),
              throws<ArgumentError>("names sim:3, but this machine and this build of PyTorch have "
                                    "only cpu, sim:0, sim:1, sim:2."));
  EXPECT_THAT(make({.ranks = 3, .devices = {device(0), device(1)}}),
              throws<ArgumentError>("ranks is 3 but devices names 2"));
  EXPECT_THAT(make({.devices = {c10::kCPU, device(1)}}),
              throws<ArgumentError>("Pass compile=False"));
}

}  // namespace
}  // namespace headrace::testing
