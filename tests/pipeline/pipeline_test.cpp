// The public interface on torch::nn modules, against plain autograd.
#include <gmock/gmock.h>
#include <torch/autograd.h>
#include <torch/library.h>
#include <torch/nn.h>

#include <atomic>

#include "headrace/headrace.h"
#include "tests/support/compare.h"
#include "tests/support/models.h"

namespace headrace::testing {
namespace {

namespace nn = torch::nn;
using at::Tensor;
using ::testing::HasSubstr;
using ::testing::StrEq;
using ::testing::ThrowsMessage;

constexpr std::array kSchedules{"gpipe", "1f1b", "zb-h1", "zb-v", "auto"};
constexpr int64_t kTokens = 11;

Tensor squared_error(const Tensor& output, const Tensor& target) {
  return at::mse_loss(output, target);
}

Tensor token_loss(const Tensor& logits, const Tensor& target) {
  return at::cross_entropy_loss(logits.flatten(0, 1), target.flatten());
}

Tensor random_tokens(int64_t rows) { return torch::randint(kTokens, {rows, 5}, at::kLong); }

void expect_plain_step(Pipeline& pipe, Net& net, int64_t rows = 8) {
  const Tensor x = random_rows(rows);
  const Tensor y = random_rows(rows);
  expect_same_step(
      net, [&] { return squared_error(net.forward(x), y); }, [&] { return pipe.step({x}, y); });
}

struct Block : nn::Module {
  Tensor forward(Tensor x) {
    const auto parts = qkv(norm1(x)).unflatten(2, {3, 2, 8}).permute({2, 0, 3, 1, 4}).unbind();
    const Tensor heads =
        at::scaled_dot_product_attention(parts[0], parts[1], parts[2], {}, 0, true);
    x = x + out(heads.transpose(1, 2).flatten(2));
    return x + down(at::gelu(up(norm2(x))));
  }

  nn::LayerNorm norm1 = register_module("norm1", nn::LayerNorm(std::vector<int64_t>{16}));
  nn::Linear qkv = register_module("qkv", nn::Linear(16, 48));
  nn::Linear out = register_module("out", nn::Linear(16, 16));
  nn::LayerNorm norm2 = register_module("norm2", nn::LayerNorm(std::vector<int64_t>{16}));
  nn::Linear up = register_module("up", nn::Linear(16, 32));
  nn::Linear down = register_module("down", nn::Linear(32, 16));
};

struct Gpt : nn::Module {
  Tensor forward(const Tensor& tokens) {
    const Tensor x = embedding(tokens) + positions(torch::arange(tokens.size(1)));
    return at::linear(second->forward(first->forward(x)), head);
  }

  nn::Embedding embedding = register_module("embedding", nn::Embedding(kTokens, 16));
  nn::Embedding positions = register_module("positions", nn::Embedding(8, 16));
  std::shared_ptr<Block> first = register_module("first", std::make_shared<Block>());
  std::shared_ptr<Block> second = register_module("second", std::make_shared<Block>());
  Tensor head = register_parameter("head", embedding->weight);
};

std::shared_ptr<Gpt> make_gpt() {
  torch::manual_seed(0);
  return std::make_shared<Gpt>();
}

template <class Module, class Loss>
void expect_plain_under_all_schedules(Module model, Loss loss, const Tensor& x, const Tensor& y) {
  for (const char* schedule : kSchedules) {
    for (int ranks = 1; ranks <= 4; ++ranks) {
      SCOPED_TRACE(concat(schedule, " on ", ranks));
      Pipeline pipe(model, loss, {.ranks = ranks, .microbatches = 4, .schedule = schedule});
      expect_same_step(
          *model, [&] { return loss(model->forward(x), y); }, [&] { return pipe.step({x}, y); });
      EXPECT_EQ(pipe.plan().schedule.ranks(), ranks);
    }
  }
}

TEST(Pipeline, TiedGptMatchesUnderAllSchedules) {
  const auto gpt = make_gpt();
  expect_plain_under_all_schedules(gpt, token_loss, random_tokens(8), random_tokens(8));
}

TEST(Pipeline, SequentialWithALossModuleMatchesUnderAllSchedules) {
  torch::manual_seed(0);
  nn::Sequential mlp;
  for (int i = 0; i < 8; ++i) {
    mlp->push_back(nn::Linear(Net::kWidth, Net::kWidth));
    mlp->push_back(nn::Tanh());
  }
  expect_plain_under_all_schedules(mlp, nn::MSELoss(), random_rows(8), random_rows(8));
}

TEST(Pipeline, AValueSkipsStagesBetweenMarkers) {
  const auto net = Net::make(4, [](Net& self, const Tensor& x) {
    const Tensor skip = self.layer(0, x).tanh();
    pipe_split();
    Tensor y = self.layer(1, skip).tanh();
    pipe_split();
    y = self.layer(2, y).tanh();
    pipe_split();
    return self.layer(3, y * skip) + x;
  });
  for (const std::string schedule : kSchedules) {
    SCOPED_TRACE(schedule);
    Pipeline pipe(net, squared_error, {.ranks = schedule == "zb-v" ? 2 : 4, .schedule = schedule});
    expect_plain_step(pipe, *net);
    ASSERT_EQ(pipe.plan().stages.size(), 4);
    EXPECT_THAT(pipe.plan().stages[2].parameters,
                ::testing::UnorderedElementsAre("l2.weight", "l2.bias"));
  }
}

TEST(Pipeline, PlansStagesAtNamedSubmodules) {
  const auto net = Net::make(4);
  Pipeline pipe(net, squared_error, {.microbatches = 4, .split = {"l3"}, .schedule = "1f1b"});
  expect_plain_step(pipe, *net);
  EXPECT_NEAR(pipe.plan().stages.at(0).share + pipe.plan().stages.at(1).share, 1, 1e-9);
  EXPECT_THAT(concat(pipe.plan()),
              ::testing::MatchesRegex(
                  "1f1b: 2 stages on 2 ranks, 4 micro-batches, estimated bubble [0-9]+%\n"
                  "stage  rank  work  parameters\n"
                  "    0     0   ..%  l0.[a-z]+ ... l2.[a-z]+ .6.\n"
                  "    1     1   ..%  l3.[a-z]+, l3.[a-z]+\n"));
}

TEST(Pipeline, TakesUnevenAndShortBatches) {
  const auto net = Net::make(3);
  Pipeline pipe(net, squared_error, {.ranks = 3, .microbatches = 4});
  for (const int rows : {10, 3, 1, 8}) expect_plain_step(pipe, *net, rows);
}

TEST(Pipeline, StepsAccumulateScaledGradients) {
  const auto net = Net::make(2);
  const Tensor x = random_rows(8);
  const Tensor y = random_rows(8);
  (squared_error(net->forward(x), y) + 3 * squared_error(net->forward(y), x)).backward();
  const Snapshot expected = gradients_of(*net);
  net->zero_grad();
  Pipeline pipe(net, squared_error);
  pipe.step({x}, y);
  EXPECT_TRUE(is_close(pipe.step({y}, x, 3), squared_error(net->forward(y), x)));
  expect_same(gradients_of(*net), expected);
}

TEST(Pipeline, PrepareChangesNothingAndKeepsTheParameters) {
  const auto gpt = make_gpt();
  const auto twin = make_gpt();
  const std::vector<Tensor> parameters = gpt->parameters();
  Pipeline pipe(gpt, token_loss);
  pipe.prepare({random_tokens(8)}, random_tokens(8));
  EXPECT_EQ(pipe.parameters().size(), parameters.size() - 1);  // the tied one comes once
  for (const auto& [name, parameter] : pipe.named_parameters()) {
    EXPECT_TRUE(std::ranges::any_of(parameters, [&tensor = parameter](const Tensor& own) {
      return own.is_same(tensor);
    })) << name;
    EXPECT_TRUE(parameter.equal(twin->named_parameters()[name])) << name;
    EXPECT_FALSE(parameter.grad().defined()) << name;
  }
  EXPECT_THAT(pipe.plan().stages.front().parameters, ::testing::Contains("head"));
  EXPECT_THAT(pipe.plan().stages.back().parameters, ::testing::Contains("head"));
}

TEST(Pipeline, CallsEvaluateOrAreDifferentiable) {
  const auto net = Net::make(4);
  Pipeline pipe(net, squared_error);
  const Tensor x = random_rows(10).requires_grad_();
  {
    const torch::NoGradGuard no_grad;
    EXPECT_TRUE(is_close(pipe(x), net->forward(x)));
    EXPECT_FALSE(pipe(x).requires_grad());
  }
  const auto loss_of = [](const Tensor& output) { return output.cumsum(0).square().sum(); };
  expect_same_step(
      *net, [&] { return loss_of(net->forward(x)); },
      [&] {
        const Tensor expected = std::exchange(x.mutable_grad(), Tensor());
        Tensor loss = loss_of(pipe(x));
        loss.backward();
        EXPECT_TRUE(is_close(x.grad(), expected));
        return loss;
      });
  expect_plain_step(pipe, *net);
}

struct TwoWay : nn::Module {
  std::tuple<Tensor, Tensor> forward(const Tensor& x, const Tensor& mask) {
    const Tensor hidden = net->layer(0, x).tanh();
    return {net->layer(1, hidden), hidden * mask};
  }

  std::shared_ptr<Net> net = register_module("net", Net::make(2));
};

TEST(Pipeline, TakesSeveralInputsAndOutputsAndASumWithItsCount) {
  const auto model = std::make_shared<TwoWay>();
  const auto sum_and_count = [](const std::tuple<Tensor, Tensor>& output, const Tensor& target) {
    const auto& [first, second] = output;
    return std::pair(((first + second).square() * (target > 0)).sum(), (target > 0).sum());
  };
  const Tensor x = random_rows(10);
  const Tensor mask = random_rows(10) > 0;
  const Tensor y = random_rows(10);
  y.narrow(0, 0, 3).fill_(-1);  // nothing counts in the first micro-batch
  Pipeline pipe(model, sum_and_count, {.microbatches = 4});
  const auto plain = [&] {
    const auto [sum, count] = sum_and_count(model->forward(x, mask), y);
    return sum / count;
  };
  expect_same_step(*model, plain, [&] { return pipe.step({x, mask}, y); });
  const std::vector<Tensor> outputs = pipe.forward({x, mask});
  ASSERT_EQ(outputs.size(), 2);
  EXPECT_TRUE(is_close(outputs[0], std::get<0>(model->forward(x, mask))));
  EXPECT_TRUE(is_close(outputs[1], std::get<1>(model->forward(x, mask))));
  EXPECT_THAT([&] { pipe.step({x}, y); },
              ThrowsMessage<ArgumentError>(HasSubstr("forward cannot be called with 1 tensor.")));
}

TEST(Pipeline, AModelMayReturnItsOwnLoss) {
  const auto net = Net::make(2, [](Net& self, const Tensor& x) {
    return self.layer(1, self.layer(0, x)).square().mean();
  });
  const Tensor x = random_rows(10);
  Pipeline pipe(net, nullptr);
  expect_same_step(*net, [&] { return net->forward(x); }, [&] { return pipe.step({x}); });
}

TEST(Pipeline, AConstantThatIsWrittenToStartsAfreshEachTime) {
  const auto net = Net::make(2, [](Net& self, const Tensor& x) {
    const Tensor scale = torch::tensor({1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0});
    scale.mul_(0.5);
    scale[2] += torch::tensor(1.5);
    const Tensor total = torch::tensor({0.25}).add_(self.weight(0).sum());
    return self.layer(1, self.layer(0, x) * scale + total);
  });
  Pipeline pipe(net, squared_error);
  for (int step = 0; step < 2; ++step) expect_plain_step(pipe, *net);
}

TEST(Pipeline, PerMicroBatchBatchNormSeesEachOneOnce) {
  const auto make = [] {
    torch::manual_seed(0);
    return nn::Sequential(nn::Linear(8, 8), nn::Tanh(), nn::BatchNorm1d(8), nn::Linear(8, 8));
  };
  nn::Sequential plain = make();
  const Tensor x = random_rows(24);
  const Tensor y = random_rows(24);
  for (int i = 0; i < 3; ++i) {
    (squared_error(plain->forward(x.chunk(3)[i]), y.chunk(3)[i]) / 3).backward();
  }
  plain->eval();
  for (const char* checkpoint : {"never", "always"}) {
    SCOPED_TRACE(checkpoint);
    nn::Sequential model = make();
    Pipeline pipe(model, nn::MSELoss(),
                  {.microbatches = 3, .checkpoint = checkpoint, .per_microbatch = true});
    pipe.step({x}, y);
    expect_same(gradients_of(*model), gradients_of(*plain));
    model->eval();
    EXPECT_TRUE(is_close(pipe(x), plain->forward(x)));
    for (const auto& item : plain->named_buffers()) {
      EXPECT_TRUE(is_close(model->named_buffers()[item.key()], item.value())) << item.key();
    }
  }
}

TEST(Pipeline, DropoutDependsOnlyOnTheSeed) {
  nn::Dropout dropout(0.5);
  const auto net = Net::make(4, [&](Net& self, Tensor x) {
    for (int i = 0; i < 4; ++i) x = dropout(self.layer(i, x).tanh());
    return x;
  });
  const Tensor x = random_rows(4).repeat({4, 1});
  const auto step = [&](int seed, const char* schedule, const char* checkpoint) {
    Pipeline pipe(net, squared_error,
                  {.microbatches = 4, .schedule = schedule, .checkpoint = checkpoint});
    net->zero_grad();
    torch::manual_seed(seed);
    pipe.step({x}, x);
    return gradients_of(*net);
  };
  const Snapshot expected = step(1, "gpipe", "never");
  for (const char* schedule : kSchedules) {
    for (const char* checkpoint : {"never", "always"}) {
      SCOPED_TRACE(concat(schedule, ", ", checkpoint));
      expect_same(step(1, schedule, checkpoint), expected);
    }
  }
  EXPECT_FALSE(is_close(step(2, "gpipe", "never").at("l0.weight"), expected.at("l0.weight")));
  const auto parts = Pipeline(net, squared_error, {.microbatches = 4})(x).chunk(4);
  EXPECT_FALSE(parts[0].eq(0).equal(parts[1].eq(0))) << "micro-batches share a mask";
}

TEST(Pipeline, ABadIndexInALateMicroBatchChangesNoGradient) {
  const auto gpt = make_gpt();
  const Tensor x = random_tokens(8);
  const Tensor bad = x.clone();
  bad[6][1] = kTokens;
  for (const char* schedule : kSchedules) {
    SCOPED_TRACE(schedule);
    Pipeline pipe(gpt, token_loss, {.microbatches = 4, .schedule = schedule});
    const Snapshot before = gradients_of(*gpt);
    pipe.prepare({x}, x);
    // A cut by cost may leave the first stage only the positions.
    const std::vector<std::string> positions{"positions.weight"};
    const int stage = pipe.plan().stages[0].parameters == positions ? 1 : 0;
    const std::string place =
        concat("stage ", stage, " on rank ", pipe.plan().stages[stage].rank, ", micro-batch 3");
    EXPECT_THAT([&] { pipe.step({bad}, x); }, ThrowsMessage<c10::IndexError>(HasSubstr(place)));
    EXPECT_THROW(pipe.step({x}, bad), c10::IndexError);
    expect_same(gradients_of(*gpt), before, 0);
    expect_same_step(
        *gpt, [&] { return token_loss(gpt->forward(x), x); }, [&] { return pipe.step({x}, x); });
  }
}

std::atomic<int> calls_until_failure = 0;

Tensor doubled_or_failing(const Tensor& x) {
  if (--calls_until_failure == 0) throw std::domain_error("a failure on request");
  return 2 * x;
}

TORCH_LIBRARY(headrace_test, library) {
  library.def("doubled(Tensor x) -> Tensor", torch::dispatch(c10::kCPU, doubled_or_failing));
}

struct Doubling : torch::autograd::Function<Doubling> {
  static Tensor forward(torch::autograd::AutogradContext*, const Tensor& x) { return 2 * x; }
  static std::vector<Tensor> backward(torch::autograd::AutogradContext*,
                                      const std::vector<Tensor>& gradients) {
    std::vector<c10::IValue> stack{gradients[0]};
    c10::Dispatcher::singleton().findSchemaOrThrow("headrace_test::doubled", "").callBoxed(stack);
    return {stack[0].toTensor()};
  }
};

TEST(Pipeline, AFailureInACustomBackwardChangesNoGradient) {
  const auto net = Net::make(4, [](Net& self, Tensor x) {
    x = Doubling::apply(self.layer(1, self.layer(0, x)));
    return self.layer(3, self.layer(2, x));
  });
  for (const char* schedule : kSchedules) {
    SCOPED_TRACE(schedule);
    Pipeline pipe(net, squared_error, {.microbatches = 4, .schedule = schedule});
    register_rule("headrace_test::doubled", "ij->ij");
    expect_plain_step(pipe, *net);
    const Snapshot before = gradients_of(*net);
    calls_until_failure = 3;
    EXPECT_THROW(pipe.step({random_rows(8)}, random_rows(8)), std::domain_error);
    expect_same(gradients_of(*net), before, 0);
    expect_plain_step(pipe, *net);
  }
}

TEST(Pipeline, TheCodeRunsInEachStepAndSeesTheWholeBatch) {
  double scale = 1;
  Tensor kept;
  const auto net = Net::make(2, [&](Net& self, const Tensor& x) {
    const Tensor hidden = self.layer(0, x) * scale / x.size(0);
    kept = hidden.detach();
    return self.layer(1, hidden);
  });
  Pipeline pipe(net, squared_error);
  for (const double each : {1.0, 2.0, 3.0}) {
    scale = each;
    expect_plain_step(pipe, *net);
    const Tensor x = random_rows(10);
    pipe(x);
    EXPECT_TRUE(is_close(kept, net->layer(0, x) * scale / 10));
  }
  EXPECT_THAT(pipe.plan().barriers, ::testing::IsEmpty());
}

TEST(Pipeline, ALossThatMixesRowsIsExactAndNamed) {
  const auto contrastive = [](const Tensor& output, const Tensor& target) {
    return at::cross_entropy_loss(output.mm(target.t()).t(), at::arange(target.size(0))).sqrt();
  };
  const auto net = Net::make(4);
  const Tensor x = random_rows(10);
  const Tensor y = random_rows(10);
  contrastive(net->forward(x), y).backward();
  const Snapshot expected = gradients_of(*net);
  net->zero_grad();
  Pipeline pipe(net, contrastive);
  pipe.step({x}, y);
  expect_same(gradients_of(*net), expected);
  ASSERT_FALSE(pipe.plan().barriers.empty());
  EXPECT_THAT(pipe.plan().barriers[0], ::testing::HasSubstr("mixes the rows of the batch"));
}

TEST(Pipeline, AccumulatesTheUsersOwnMicroBatches) {
  const auto net = Net::make(4);
  std::vector<std::vector<Tensor>> batches;
  std::vector<Tensor> losses;
  for (const int64_t rows : {3, 1, 5}) {
    const auto& batch = batches.emplace_back(std::vector{random_rows(rows), random_rows(rows)});
    losses.emplace_back(squared_error(net->forward(batch[0]), batch[1])).backward();
  }
  const Snapshot expected = gradients_of(*net);
  net->zero_grad();
  EXPECT_TRUE(is_close(Pipeline(net, squared_error).accumulate(batches), at::stack(losses)));
  expect_same(gradients_of(*net), expected);
}

TEST(Pipeline, VerifyShowsWhatIsStaticAndRecaptureRenewsIt) {
  double scale = 1;
  const auto net = testing::Net::make(2, [&](testing::Net& self, const at::Tensor& x) {
    return self.layer(1, self.layer(0, x) * scale);
  });
  const at::Tensor x = testing::random_rows(8);
  const at::Tensor y = testing::random_rows(8);
  Pipeline pipe(net, torch::nn::MSELoss(), {.is_static = true});
  pipe.verify({x}, y);
  scale = 2;
  EXPECT_THROW(pipe.verify({x}, y), Error);
  pipe.recapture();
  pipe.verify({x}, y);
  EXPECT_FALSE(pipe.parameters()[0].grad().defined());
}

TEST(Pipeline, RefusesBadOptionsAndNamesTheWayOut) {
  const auto net = Net::make(3);
  const auto expect_refusal = [&](const PipelineOptions& options, const char* message) {
    EXPECT_THAT(
        [&] { Pipeline(net, squared_error, options).step({random_rows(8)}, random_rows(8)); },
        ThrowsMessage<ArgumentError>(StrEq(message)));
  };
  expect_refusal({.ranks = 0}, "Pipeline: ranks is 0 but must be from 1 to 1024.");
  expect_refusal({.checkpoint = "yes"},
                 "Pipeline: unknown checkpoint \"yes\". Choose from never, except_last, always.");
  expect_refusal({.ranks = 3, .schedule = make_schedule("1f1b", 2, 4)},
                 "Pipeline: ranks is 3 but the schedule has 2. Leave ranks out.");
  expect_refusal({.ranks = 4},
                 "Pipeline: the model can give at most 3 stages, one per layer with parameters, "
                 "but a pipeline of 4 ranks needs at least 4. Use fewer ranks, or mark the cuts "
                 "with pipe_split().");
  expect_refusal({.split = {"l1"}, .schedule = "zb-v"},
                 "Pipeline: split gives 2 stages, but the schedule \"zb-v\" on 2 ranks needs 4. "
                 "Change the cuts or the ranks, or use the schedule \"auto\".");
  expect_refusal({.split = {"l7"}},
                 "Pipeline: split names \"l7\", but the model never calls it or reads a parameter "
                 "of it. Name a submodule that its forward pass uses.");
  expect_refusal({.chunk_spec = {{"x", 0}}},
                 "Pipeline.step: chunk_spec names \"x\", but the arguments are target, 0.");
}

}  // namespace
}  // namespace headrace::testing
