// Steps that are replayed as graphs on the simulated accelerator, against plain autograd on the
// CPU.
#include <torch/library.h>
#include <torch/optim/sgd.h>

#include "tests/devices/twins.h"

namespace headrace::testing {
namespace {

using simulator::take_graph_counts;
using Graphs = Simulated;

void descend(const Twins& twins) {
  for (const auto& model : {twins.model.ptr(), twins.plain.ptr()}) {
    torch::optim::SGD(model->parameters(), 0.1).step();
    model->zero_grad();
  }
}

void step_on_tokens(Twins& twins, int64_t rows = 8) {
  const Tensor tokens = torch::randint(kTokens, {2, rows, 5}, at::kLong);
  twins.step(tokens[0], tokens[1]);
}

TEST_F(Graphs, TheSecondStepCapturesAndLaterOnesReplay) {
  Twins twins(mlp, {.devices = {device(1)}, .microbatches = 4});
  std::vector<simulator::GraphCounts> counts;
  for (int step = 0; step < 4; ++step) {
    take_graph_counts();
    twins.step();
    counts.push_back(take_graph_counts());
    if (step != 2) descend(twins);  // the last one adds to .grad
  }
  EXPECT_EQ(counts[0].replays, 0);
  EXPECT_EQ(counts[1].captures, 4 * 2);
  for (const simulator::GraphCounts& later : {counts[2], counts[3]}) {
    EXPECT_EQ(later.captures, 0);
    EXPECT_EQ(later.replays, counts[1].captures);
    EXPECT_LT(later.operators, counts[0].operators / 4);
  }
}

TEST_F(Graphs, ShapesThatTakeTurnsMatchUnderEachSchedule) {
  for (const char* schedule : {"gpipe", "1f1b", "zb-v"}) {
    for (const char* checkpoint : {"never", "except_last"}) {
      SCOPED_TRACE(concat(schedule, ' ', checkpoint));
      Twins twins(transformer,
                  {.devices = {device(1), device(1)},
                   .microbatches = 4,
                   .schedule = schedule,
                   .checkpoint = checkpoint},
                  next_token_loss);
      for (const int64_t rows : {8, 5, 8, 5, 8, 5}) {
        take_graph_counts();
        step_on_tokens(twins, rows);
        descend(twins);
      }
      const simulator::GraphCounts counts = take_graph_counts();
      EXPECT_EQ(counts.captures, 0);
      EXPECT_GT(counts.replays, 0);
    }
  }
}

TEST_F(Graphs, DropoutDrawsWhatItWouldWithout) {
  const Maker make =
      around([](Part& self, const Tensor& x) { return at::dropout(self.linear(x), 0.5, true); });
  const auto train = [&](const char* setting) {
    setenv("HEADRACE_CUDA_GRAPHS", setting, 1);
    nn::Sequential model = seeded(make);
    Pipeline pipe(model, mse, {.devices = {device(0), device(1)}, .microbatches = 2});
    const Tensor x = random_rows(8);
    take_graph_counts();
    std::vector<Tensor> gradients;
    for (int step = 0; step < 4; ++step) {
      model->zero_grad();
      pipe.step({x}, x);
      gradients.push_back(model->parameters()[0].grad().cpu());
    }
    EXPECT_EQ(take_graph_counts().replays > 0, setting[0] == '1');
    return at::stack(gradients);
  };
  const Tensor without = train("0");
  EXPECT_TRUE(train("1").equal(without));
  EXPECT_FALSE(without[2].equal(without[3]));
}

TEST_F(Graphs, NumbersBuffersAndWeightsMayChange) {
  double scale = 1;
  const Maker make = [&] {
    const auto scaled =
        part([&](Part& self, const Tensor& x) { return self.linear(x) * scale + self.extra; });
    scaled->extra = scaled->register_buffer("shift", torch::zeros({kWidth}));
    return sequence({part(dense), scaled, part(dense)});
  };
  Twins twins(make, {.devices = {device(0)}, .microbatches = 2});
  for (int step = 0; step < 10; ++step) {
    scale += 0.25;
    take_graph_counts();
    twins.step();
    descend(twins);
    for (const nn::Sequential& model : {twins.model, twins.plain}) {
      model->buffers()[0].set_data(model->buffers()[0] + 0.1);
      if (step == 5) model->parameters()[0].set_data(model->parameters()[0].detach() * 2);
    }
  }
  EXPECT_GT(take_graph_counts().replays, 0);
}

TEST_F(Graphs, AGradientThatIsKeptStaysAsItWas) {
  Twins twins(mlp, {.devices = {device(0)}, .microbatches = 2});
  std::vector<std::pair<Tensor, Tensor>> kept;
  for (int step = 0; step < 4; ++step) {
    twins.step();
    kept.emplace_back(twins.model->parameters()[0].grad(), twins.plain->parameters()[0].grad());
    descend(twins);
  }
  for (const auto& [ours, plain] : kept) EXPECT_TRUE(is_close(ours.cpu(), plain));
  EXPECT_GT(take_graph_counts().replays, 0);
}

std::vector<std::pair<Tensor, Tensor>> logged;  // each with a copy

Tensor log_and_double(const Tensor& x) {
  if (!x.is_cpu() && x.cpu().any().item<bool>()) logged.emplace_back(x, x.cpu());
  return x * 2;
}

TORCH_LIBRARY_FRAGMENT(graph_tests, library) {
  library.def("log(Tensor x) -> Tensor",
              torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, &log_and_double));
}

TEST_F(Graphs, AnOperatorMayKeepItsOperand) {
  const auto log = c10::Dispatcher::singleton()
                       .findSchemaOrThrow("graph_tests::log", "")
                       .typed<Tensor(const Tensor&)>();
  Twins twins(
      around([&](Part& self, const Tensor& x) { return self.linear(x) + log.call(x.detach()); }),
      {.devices = {device(0)}, .microbatches = 1});
  for (int step = 0; step < 4; ++step) twins.step();
  EXPECT_GT(take_graph_counts().replays, 0);
  EXPECT_GE(logged.size(), 4);
  for (const auto& [kept, copy] : std::exchange(logged, {})) EXPECT_TRUE(kept.cpu().equal(copy));
}

TEST_F(Graphs, ALargerStepDropsThem) {
  Twins twins(mlp, {.devices = {device(0)}, .microbatches = 1});
  for (const int64_t rows : {8, 8, 16}) twins.step(rows);
  take_graph_counts();
  twins.step(8);
  EXPECT_GT(take_graph_counts().captures, 0);
}

TEST_F(Graphs, AFailedCaptureChangesNothingAndIsNotTriedAgain) {
  Twins twins(mlp, {.devices = {device(0)}, .microbatches = 2});
  twins.step();
  take_graph_counts(/*fail_next_capture=*/true);
  EXPECT_THAT([&] { twins.pipe.step({random_rows(8)}, random_rows(8)); },
              throws<c10::Error>("start with HEADRACE_CUDA_GRAPHS=0"));
  twins.expect_same_gradients();
  for (int step = 0; step < 3; ++step) twins.step();
  EXPECT_EQ(take_graph_counts().captures, 0);
}

TEST_F(Graphs, AStepThatNeedsMuchOfTheMemoryHasNone) {
  Twins twins(mlp, {.devices = {device(0)}, .microbatches = 1});
  take_graph_counts();
  for (int step = 0; step < 3; ++step) twins.step(8192);
  EXPECT_GT(twins.pipe.plan().peak_bytes[0], simulator::kMemory / 4);
  EXPECT_EQ(take_graph_counts().captures, 0);
}

}  // namespace
}  // namespace headrace::testing
