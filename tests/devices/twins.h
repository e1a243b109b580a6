// Models for the simulated accelerator, each pipelined beside a plain copy on the CPU.
#pragma once

#include <torch/nn.h>

#include "headrace/headrace.h"
#include "tests/devices/fixture.h"
#include "tests/support/compare.h"
#include "tests/support/models.h"

namespace headrace::testing {

namespace nn = torch::nn;
using at::Tensor;
using simulator::device;
using DeviceList = std::vector<c10::Device>;

inline constexpr int64_t kWidth = Net::kWidth;
inline constexpr int64_t kTokens = 11;

// A linear layer, which `function` may use as it likes. It may also stash or pop "skip".
struct Part : nn::Module, Skippable {  // NOLINT(misc-multiple-inheritance)
  using Function = std::function<Tensor(Part&, Tensor)>;

  explicit Part(Function function, const Names& names = {})
      : Skippable(names), function(std::move(function)) {}
  Tensor forward(Tensor x) { return function(*this, std::move(x)); }
  using Skippable::pop;
  using Skippable::stash;

  Function function;
  nn::Linear linear = register_module("linear", nn::Linear(kWidth, kWidth));
  Tensor extra;
};

using Parts = std::vector<std::shared_ptr<Part>>;
using Maker = std::function<nn::Sequential()>;

inline std::shared_ptr<Part> part(Part::Function function, const Skippable::Names& names = {}) {
  return std::make_shared<Part>(std::move(function), names);
}

inline Tensor dense(Part& self, const Tensor& x) { return self.linear(x).tanh(); }

inline nn::Sequential sequence(const Parts& parts) {
  nn::Sequential model;
  for (const auto& each : parts) model->push_back(each);
  return model;
}

inline nn::Sequential mlp() {
  Parts parts;
  for (int i = 0; i < 6; ++i) parts.push_back(part(dense));
  return sequence(parts);
}

inline Maker around(const Part::Function& middle) {
  return [middle] { return sequence({part(dense), part(middle), part(dense)}); };
}

inline Tensor attend(Part& self, const Tensor& x) {
  const Tensor heads =
      self.linear(at::layer_norm(x, {kWidth})).unflatten(2, {2, -1}).transpose(1, 2);
  const Tensor mixed = at::scaled_dot_product_attention(heads, heads, heads, {}, 0, true);
  const Tensor positions = torch::arange(x.size(1), x.options()).sin().unsqueeze(1);
  return x + mixed.transpose(1, 2).flatten(2) + positions;
}

// Its embedding is its head too, and a skip crosses all stages.
inline nn::Sequential transformer() {
  const auto embed = [](Part& self, const Tensor& tokens) {
    const Tensor x = self.linear(at::embedding(self.extra, tokens));
    self.stash("skip", x.slice(1, 1, 2));
    return x;
  };
  const auto head = [](Part& self, const Tensor& x) {
    return at::linear(self.linear(x + self.pop("skip")), self.extra);
  };
  Parts parts{part(embed, {.stash = {"skip"}})};
  for (int i = 0; i < 4; ++i) parts.push_back(part(attend));
  parts.push_back(part(head, {.pop = {"skip"}}));
  const Tensor table = torch::randn({kTokens, kWidth}).mul(0.3);
  for (const auto& each : {parts.front(), parts.back()}) {
    each->extra = each->register_parameter("table", table);
  }
  return sequence(parts);
}

inline Tensor mse(const Tensor& output, const Tensor& target) {
  return at::mse_loss(output, target);
}

inline Tensor next_token_loss(const Tensor& logits, const Tensor& target) {
  return at::cross_entropy_loss(logits.flatten(0, 1), target.flatten(), {}, at::Reduction::Mean, 0);
}

inline Tensor hosted(const Tensor& tensor) { return tensor.defined() ? tensor.cpu() : tensor; }

inline nn::Sequential seeded(const Maker& make) {
  torch::manual_seed(0);
  return make();
}

// A pipelined model, and a plain one that stays on the CPU.
struct Twins {
  Twins(const Maker& make, const PipelineOptions& options, decltype(&mse) loss = mse)
      : model(seeded(make)), plain(seeded(make)), loss(loss), pipe(model, loss, options) {}

  void expect_same_gradients() const {
    Snapshot gradients = gradients_of(*model);
    for (auto& [name, gradient] : gradients) gradient = hosted(gradient);
    expect_same(gradients, gradients_of(*plain));
    for (const Tensor& weight : model->parameters()) {
      EXPECT_TRUE(!weight.grad().defined() || weight.grad().device() == weight.device());
    }
  }

  void step(const Tensor& x, const Tensor& y) {
    const Tensor expected = loss(plain->forward(x.cpu().clone()), y.cpu());
    expected.backward();
    const Tensor actual = pipe.step({x}, y);
    EXPECT_EQ(actual.device(), x.device());
    EXPECT_TRUE(is_close(actual.cpu(), expected.detach()));
    expect_same_gradients();
  }

  void step(int64_t rows = 8) { step(random_rows(rows), random_rows(rows)); }

  nn::Sequential model;
  nn::Sequential plain;
  decltype(&mse) loss;
  Pipeline pipe;
};

template <class Error>
auto throws(const std::string& text) {
  return ::testing::ThrowsMessage<Error>(::testing::HasSubstr(text));
}

using Devices = Simulated;

}  // namespace headrace::testing
