#include "tests/support/models.h"

#include <utility>

#include "headrace/base/text.h"
#include "headrace/graph/passes.h"

namespace headrace::testing {

std::shared_ptr<Net> Net::make(int layers, Forward forward) {
  torch::manual_seed(0);
  auto net = std::make_shared<Net>();
  for (int i = 0; i < layers; ++i) {
    net->layers_.emplace_back(
        net->register_module(concat('l', i), torch::nn::Linear(kWidth, kWidth)));
  }
  net->forward_ = std::move(forward);
  return net;
}

at::Tensor Net::forward(at::Tensor x) {
  if (forward_) return forward_(*this, x);
  for (torch::nn::Linear& linear : layers_) x = linear(x).tanh();
  return x;
}

graph::Capture capture_of(Net& net, const at::Tensor& x) {
  graph::Subject subject{.parameters = net.parameters().size()};
  for (const auto& items : {net.named_parameters(), net.named_buffers()}) {
    for (const auto& item : items) subject.state.push_back({item.key(), item.value()});
  }
  subject.run = [&](const graph::Tensors& inputs) {
    return graph::Result{.outputs = {net.forward(inputs[0])}};
  };
  graph::Capture capture = graph::trace(subject, {{"x", x}}, {.goal = graph::Goal::loss}).capture;
  graph::clean_up(capture);
  return capture;
}

}  // namespace headrace::testing
