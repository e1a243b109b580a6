// What only eager stages do on the simulated accelerator, and the writes that they refuse there.
#include <c10/core/InferenceMode.h>

#include "headrace/pipeline/eager/clocked.h"
#include "tests/devices/twins.h"

namespace headrace::testing {
namespace {

TEST_F(Devices, EagerStagesMixTheCpuWithDevices) {
  for (const DeviceList& devices :
       {DeviceList{c10::kCPU, device(0), c10::kCPU}, DeviceList{device(1), c10::kCPU, device(0)}}) {
    Twins twins(transformer,
                {.devices = devices, .microbatches = 4, .schedule = "zb-h1", .compile = false},
                next_token_loss);
    const Tensor tokens = torch::randint(kTokens, {8, 4}, at::kLong);
    twins.step(tokens, tokens);
    twins.pipe.verify({tokens}, tokens);
  }
}

PipelineOptions eager_layers(DeviceList devices) {
  PipelineOptions options{.devices = std::move(devices), .microbatches = 2, .compile = false};
  for (size_t i = 1; i < options.devices.size(); ++i) options.split.push_back(concat(i));
  return options;
}

Tensor stash_output(Part& self, const Tensor& x) {
  Tensor output = self.linear(x);
  self.stash("skip", output);
  return output;
}

Tensor add_skip(Part& self, const Tensor& x) { return self.linear(x + self.pop("skip")); }

TEST_F(Devices, AWriteToTheCopyOfAStashedTensorIsRefused) {
  const nn::Sequential model =
      sequence({part(stash_output, {.stash = {"skip"}}),
                part([](Part& self, const Tensor& x) { return self.linear(x.relu_()); }),
                part(add_skip, {.pop = {"skip"}})});
  Pipeline pipe(model, mse, eager_layers({device(0), device(1), device(2)}));
  EXPECT_THAT([&] { pipe.step({random_rows(4)}, random_rows(4)); },
              throws<Error>("writes in place to \"skip\""));
  const c10::InferenceMode inference;
  EXPECT_THAT([&] { pipe(random_rows(4)); }, throws<Error>("writes in place to \"skip\""));
}

TEST_F(Devices, AWriteToOneOfTwoCopiesOfATensorIsRefused) {
  const auto make = [](const Part::Function& middle) {
    return [middle] {
      const auto writing = [](Part& self, const Tensor& x) { return add_skip(self, x.relu_()); };
      return sequence({part(stash_output, {.stash = {"skip"}}), part(middle),
                       part(writing, {.pop = {"skip"}})});
    };
  };
  const PipelineOptions options = eager_layers({device(0), device(1), device(2)});
  Twins passing(make([](Part& /*self*/, const Tensor& x) { return x.view_as(x); }), options);
  EXPECT_THAT([&] { passing.step(); }, throws<Error>("shares memory with another of its inputs"));
  Twins(make([](Part& self, const Tensor& x) { return self.linear(x); }), options).step();
}

TEST_F(Devices, AWriteThatTheCopyOfTheTargetWouldMissIsRefused) {
  const auto rectifying = [](Part& self, const Tensor& x) { return dense(self, x.relu_()); };
  Pipeline pipe(sequence({part(rectifying), part(dense)}), mse,
                eager_layers({device(0), device(1)}));
  const Tensor x = random_rows(4).to(device(0));
  EXPECT_THAT([&] { pipe.step({x}, x); }, throws<Error>("shares memory with another"));
}

TEST_F(Devices, AWriteToABufferThatEagerStagesShareIsRefused) {
  const Parts parts{
      part([](Part& self, const Tensor& x) { return dense(self, x) + self.extra; }),
      part([](Part& self, const Tensor& x) { return dense(self, x) + self.extra.add_(1); })};
  const Tensor shared = torch::zeros({kWidth});
  for (const auto& each : parts) each->extra = each->register_buffer("shared", shared);
  Pipeline pipe(sequence(parts), mse, eager_layers({device(0), device(1)}));
  EXPECT_THAT([&] { pipe.step({random_rows(4)}, random_rows(4)); },
              throws<Error>("\"0.shared\" is written to while stages on sim:0 and sim:1 use it"));
}

TEST_F(Devices, AClockedPipelineLeavesItsOutputsOnTheLastDevice) {
  const DeviceList devices{device(1), c10::kCPU, device(0)};
  Twins twins(around(dense), {.ranks = 1});
  for (size_t i = 0; i < devices.size(); ++i) twins.model[i]->to(devices[i]);
  const Tensor x = random_rows(4);
  twins.plain->forward(x).square().sum().backward();
  pipeline::ClockedPipeline clocked({.devices = devices, .checkpoint = "except_last"});
  std::vector<Tensor> outputs;
  for (const detail::Value& value :
       clocked.forward(detail::chain_of(twins.model), twins.model->parameters(),
                       {{x.slice(0, 0, 2)}, {x.slice(0, 2)}}, true)) {
    outputs.push_back(value.tensors.at(0));
    EXPECT_EQ(outputs.back().device(), device(0));
  }
  at::cat(outputs).square().sum().backward();
  twins.expect_same_gradients();
}

}  // namespace
}  // namespace headrace::testing
