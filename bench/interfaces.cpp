// Times training steps of several architectures through the C++ interface, beside plain LibTorch.
// The two take turns, and a figure is a median. A step has clipping and AdamW.
#include <torch/nn.h>
#include <torch/optim/adamw.h>

#include <algorithm>
#include <chrono>
#include <iomanip>
#include <iostream>
#include <vector>

#include "headrace/headrace.h"

namespace {

namespace nn = torch::nn;

constexpr int64_t kRows = 16;

// With several experts, each takes every token, and the router weighs their results.
class Block : public nn::Module {
 public:
  Block(int64_t width, int64_t experts)
      : norm_(register_module("norm", nn::LayerNorm(std::vector{width}))),
        qkv_(register_module("qkv", nn::Linear(width, 3 * width))),
        out_(register_module("out", nn::Linear(width, width))),
        up_(register_module("up", nn::Linear(width, 4 * width))),
        down_(register_module("down", nn::Linear(4 * width, width))) {
    if (experts > 1) router_ = register_module("router", nn::Linear(width, experts));
  }

  at::Tensor forward(at::Tensor x) {
    const auto qkv = qkv_(norm_(x)).unflatten(2, {-1, 64}).transpose(1, 2).chunk(3, 1);
    x = x +
        out_(at::scaled_dot_product_attention(qkv[0], qkv[1], qkv[2]).transpose(1, 2).flatten(2));
    at::Tensor hidden = at::gelu(up_(norm_(x)));
    if (router_) {
      const at::Tensor gates = router_(x).softmax(-1).unsqueeze(-1);
      hidden = (hidden.unflatten(2, {gates.size(2), -1}) * gates).flatten(2);
    }
    return x + down_(hidden);
  }

 private:
  nn::LayerNorm norm_;
  nn::Linear qkv_, out_, up_, down_;
  nn::Linear router_ = nullptr;
};

nn::Sequential convolutions(int64_t inputs, int64_t outputs) {
  const auto convolution = [&](int64_t from) {
    return nn::Conv2d(nn::Conv2dOptions(from, outputs, 3).padding(1));
  };
  nn::Sequential layers(convolution(inputs), nn::GroupNorm(8, outputs), nn::SiLU(),
                        convolution(outputs), nn::GroupNorm(8, outputs), nn::SiLU());
  return layers;
}

// One level of a U-Net, around the levels below it.
class Level : public nn::Module {
 public:
  Level(int64_t inputs, int64_t width, int below)
      : down_(register_module("down", convolutions(inputs, width))) {
    if (below == 0) return;
    inner_ = register_module("inner", std::make_shared<Level>(width, 2 * width, below - 1));
    up_ = register_module("up", convolutions(3 * width, width));
  }

  at::Tensor forward(const at::Tensor& x) {
    at::Tensor skip = down_->forward(x);
    if (!inner_) return skip;
    const at::Tensor low = inner_->forward(at::avg_pool2d(skip, 2));
    return up_->forward(at::cat({at::upsample_nearest2d(low, {x.size(2), x.size(3)}), skip}, 1));
  }

 private:
  nn::Sequential down_;
  std::shared_ptr<Level> inner_;
  nn::Sequential up_ = nullptr;
};

std::pair<nn::Sequential, at::Tensor> build(const std::string& name, bool is_large) {
  nn::Sequential model;
  if (name == "unet") {
    model->push_back(std::make_shared<Level>(3, is_large ? 96 : 16, 2));
    return {model, at::randn({kRows, 3, 64, 64})};
  }
  const int64_t width = is_large ? 768 : 192;
  if (name == "vit") {
    model->push_back(nn::Conv2d(nn::Conv2dOptions(3, width, 16).stride(16)));
    model->push_back(nn::Functional([](const at::Tensor& x) { return x.flatten(2).mT(); }));
  } else {
    model->push_back(nn::Embedding(30000, width));
  }
  for (int i = 0; i < (is_large ? 12 : 4); ++i)
    model->push_back(std::make_shared<Block>(width, name == "mixture" ? 8 : 1));
  return {model, name == "vit" ? at::randn({kRows, 3, 160, 160})
                               : at::randint(30000, {kRows, 128}, at::kLong)};
}

void compare(const std::string& name, bool is_large) {
  auto [model, batch] = build(name, is_large);
  const auto loss = [](const at::Tensor& out, const at::Tensor&) { return out.square().mean(); };
  headrace::Pipeline pipe(model, loss, {.ranks = 2});
  torch::optim::AdamW optimizer(model->parameters(), 1e-5);
  std::vector<std::vector<double>> times(2);
  for (int turn = 0; turn < 14; ++turn) {
    const auto start = std::chrono::steady_clock::now();
    if (turn % 2 == 0) {
      loss(model->forward(batch), {}).backward();
    } else {
      pipe.step({batch});
    }
    pipe.clip_grad_norm(1);
    optimizer.step();
    optimizer.zero_grad();
    const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
    if (turn >= 4) times[turn % 2].push_back(time.count());
  }
  for (std::vector<double>& each : times) std::ranges::sort(each);
  std::cout << name << (is_large ? " large" : " small") << " float32 C++ " << std::fixed
            << std::setprecision(0) << times[0][2] << ' ' << times[1][2] << ' '
            << std::setprecision(2) << times[0][2] / times[1][2] << '\n'
            << std::flush;
}

}  // namespace

int main() try {
  for (const char* name : {"encoder", "vit", "unet", "mixture"}) {
    for (const bool is_large : {false, true}) compare(name, is_large);
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
