// What a capture records, what it leaves alone, and where it is cut.
#include "headrace/graph/capture.h"

#include <gmock/gmock.h>

#include "headrace/dispatch/random.h"
#include "headrace/graph/cut.h"
#include "headrace/graph/interpreter.h"
#include "headrace/graph/print.h"
#include "tests/support/compare.h"
#include "tests/support/models.h"

namespace headrace::graph {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using testing::Net;
using testing::random_rows;

// Computes only what `ref` needs, so a value that was overwritten would show.
at::Tensor replay(const Capture& capture, const Ref& ref, const Net& net, const at::Tensor& x) {
  const dispatch::Bypass bypass;
  const auto input = [&](ValueId value) {
    const Source& source = capture.source_of(value);
    if (source.kind == Source::Kind::cotangent) return at::ones({});
    return source.kind == Source::Kind::state ? net.parameters().at(source.index) : x;
  };
  return Evaluator(capture.graph, input, 0).evaluate(ref);
}

TEST(Capture, PrintsAsText) {
  const auto net = Net::make(
      1, [](Net& self, const at::Tensor& x) { return self.layer(0, x).relu_()[1].sum(); });
  EXPECT_EQ(concat('\n', capture_of(*net, random_rows(4))), R"(
%x: f32[4, 8] = argument
%l0.weight: f32[8, 8] = state
%l0.bias: f32[8] = state
%cotangent0: f32[] = cotangent
forward:
  %3: f32[4, 8] = aten::addmm(%l0.bias, %x, %l0.weight as f32[8, 8 : 1, 8], 1, 1)
  %4: f32[4, 8] = aten::relu_(copy %3)
  %5: f32[] = aten::sum(%4 as f32[8 + 8], None)
backward:
  %7: f32[4, 8] = aten::select_backward(%cotangent0 as f32[8 : 0], [4, 8], 0, 1)
  %8: f32[4, 8] = aten::threshold_backward(%7, %4, 0)
  %9: f32[8, 8] = aten::mm(%8 as f32[8, 4 : 1, 8], %x)
  %10: f32[1, 8] = aten::sum.dim_IntList(%8, [0], True, None)
return %5
grad %l0.weight += %9
grad %l0.bias += %10 as f32[8]
)");
}

TEST(Capture, MakesWritesThroughViewsFunctional) {
  const auto net = Net::make(1, [](Net& self, const at::Tensor& x) {
    const at::Tensor y = self.layer(0, x);
    const at::Tensor before = y + 1;
    const at::Tensor earlier_view = y.t();
    y.narrow(1, 2, 3).mul_(3);
    y[0].zero_();
    return (before * earlier_view.t()).sum();
  });
  const Capture capture = capture_of(*net, random_rows(4));
  std::vector<int> writers(capture.graph.values.size());
  for (const Node& node : capture.graph.nodes) {
    for (const ValueId value : node.outputs()) EXPECT_EQ(++writers[value], 1);
  }
  EXPECT_TRUE(capture.updates.empty());

  const at::Tensor x = random_rows(4);
  const at::Tensor loss = net->forward(x);
  loss.backward();
  EXPECT_TRUE(testing::is_close(replay(capture, capture.outputs[0].ref, *net, x), loss));
  testing::Snapshot gradients;
  for (const Term& term : capture.gradients) {
    gradients[capture.sources[term.source].name] = replay(capture, term.ref, *net, x);
  }
  testing::expect_same(gradients, testing::gradients_of(*net));
}

TEST(Capture, ChangesNoWeightBufferArgumentOrGenerator) {
  torch::nn::BatchNorm1d norm(Net::kWidth);
  const auto net = Net::make(1, [&](Net& self, const at::Tensor& x) {
    self.weight(0).detach().clamp_(-0.1, 0.1);
    return at::dropout(norm(self.layer(0, x.mul_(2))), 0.5, true).sum();
  });
  net->register_module("norm", norm);
  const at::Tensor x = random_rows(4);
  const auto state = [&] {
    testing::Snapshot all{{"x", x.clone()}, {"seed", dispatch::default_generator().get_state()}};
    for (const auto& items : {net->named_parameters(), net->named_buffers()}) {
      for (const auto& item : items) all[item.key()] = item->detach().clone();
    }
    return all;
  };
  const testing::Snapshot before = state();
  const Capture capture = capture_of(*net, x);
  testing::expect_same(state(), before, 0);
  for (const at::Tensor& parameter : net->parameters()) EXPECT_FALSE(parameter.grad().defined());
  EXPECT_TRUE(capture.is_random());
  std::vector<std::string> updated;
  updated.reserve(capture.updates.size());
  for (const Update& update : capture.updates) {
    updated.push_back(capture.sources[update.source].name);
  }
  EXPECT_THAT(updated,
              ::testing::UnorderedElementsAre("x", "l0.weight", "norm.running_mean",
                                              "norm.running_var", "norm.num_batches_tracked"));
}

// Skips layer 2 unless the input's sum is positive.
at::Tensor skipping_loss(Net& net, at::Tensor x) {
  const bool positive = (x.sum() > 0).item<bool>();
  for (int i = 0; i < 4; ++i) {
    if (i == 2 && !positive) continue;
    mark(concat('l', i));
    x = net.layer(i, x);
  }
  return x.sum();
}

TEST(Capture, GuardsABranchOnTheInput) {
  const auto net = Net::make(4, skipping_loss);
  const at::Tensor x = random_rows(4).abs();
  const Capture capture = capture_of(*net, x);
  ASSERT_EQ(capture.guards.size(), 1);
  const Guard& guard = capture.guards[0];
  EXPECT_EQ(guard.reason, "item() or a branch (aten::_local_scalar_dense)");
  EXPECT_TRUE(replay(capture, guard.ref, *net, 2 * x).equal(guard.expected));
  EXPECT_FALSE(replay(capture, guard.ref, *net, -x).equal(guard.expected));
}

TEST(Capture, RefusesReadsThatItCannotGuard) {
  const auto expect_refusal = [](Net::Forward forward, const char* words) {
    const auto net = Net::make(1, std::move(forward));
    EXPECT_THAT([&] { capture_of(*net, random_rows(4)); },
                ::testing::ThrowsMessage<CaptureError>(HasSubstr(words)));
  };
  expect_refusal([](Net&, const at::Tensor& x) { return x * x.accessor<float, 2>()[0][0]; },
                 "reads a tensor's memory without calling an operator");
}

std::vector<int> stages_of_layers(const Capture& capture, const Cut& cut) {
  const std::vector<int> stages = assign_stages(capture, cut);
  std::vector<int> layers;
  for (size_t i = 0; i < stages.size(); ++i) {
    if (capture.graph.nodes[i].name() == "aten::addmm") layers.push_back(stages[i]);
  }
  return layers;
}

TEST(Cut, SurvivesARecaptureThatSkipsALayer) {
  const auto net = Net::make(4, skipping_loss);
  const Capture whole = capture_of(*net, random_rows(4).abs());
  const Capture shorter = capture_of(*net, -random_rows(4).abs());
  const Cut named = cut_at_submodules(whole, {"l2"});
  EXPECT_THAT(stages_of_layers(whole, named), ElementsAre(0, 0, 1, 1));
  EXPECT_THAT(stages_of_layers(shorter, named), ElementsAre(0, 0, 1));
  const Cut balanced = cut_at_layers(whole, {1, 2, 3});
  EXPECT_THAT(stages_of_layers(whole, balanced), ElementsAre(0, 1, 2, 3));
  EXPECT_THAT(stages_of_layers(shorter, balanced), ElementsAre(0, 1, 3));
}

}  // namespace
}  // namespace headrace::graph
