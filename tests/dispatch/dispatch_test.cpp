// Phantoms and seeded random operators.
#include <gtest/gtest.h>
#include <torch/nn.h>

#include "headrace/dispatch/phantom.h"
#include "headrace/dispatch/random.h"

namespace headrace::dispatch {
namespace {

bool throws_phantom_read(c10::function_ref<void()> read) {
  try {
    read();
  } catch (const std::exception& error) {
    return is_phantom_read(error);
  }
  return false;
}

TEST(Phantom, HasATypeAndViewsButThrowsOnARead) {
  const TensorType type = TensorType::of(torch::empty({3, 5}, at::kDouble).t());
  const at::Tensor phantom = make_phantom(type);
  EXPECT_EQ(TensorType::of(phantom), type);
  EXPECT_TRUE(is_phantom(phantom.t()[1].detach()));
  EXPECT_FALSE(is_phantom(torch::empty({0})));
  EXPECT_TRUE(throws_phantom_read([&] { phantom.const_data_ptr<double>(); }));
  EXPECT_TRUE(throws_phantom_read([&] { phantom[1][2].item(); }));
  EXPECT_TRUE(throws_phantom_read([&] { phantom.sum(); }));
}

TEST(Phantom, WithholdingReachesEarlierViews) {
  const at::Tensor whole = torch::ones({4});
  const at::Tensor part = whole[1];
  withhold_data(whole.storage());
  EXPECT_TRUE(throws_phantom_read([&] { part.item(); }));
}

void expect_seeded(const char* name, const Stack& arguments) {
  SCOPED_TRACE(name);
  const Operator op = c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
  const auto call = [&](uint64_t seed) {
    Stack stack = arguments;
    const at::Tensor before = default_generator().get_state();
    call_seeded(op, stack, seed);
    EXPECT_TRUE(default_generator().get_state().equal(before));
    return stack[0].toTensor();
  };
  EXPECT_TRUE(is_random(op, arguments));
  torch::manual_seed(0);
  const at::Tensor first = call(1);
  torch::randn({1});  // leaves the second of a pair of normal numbers in the generator
  EXPECT_TRUE(call(1).equal(first));
  EXPECT_FALSE(call(2).equal(first));
}

TEST(CallSeeded, DependsOnlyOnTheSeedAndLeavesTheDefaultGenerator) {
  const c10::IValue none;
  expect_seeded("aten::bernoulli", {torch::full({64}, 0.5), none});
  // These take no generator.
  expect_seeded("aten::native_dropout", {torch::ones({64}), 0.5, true});
  expect_seeded("aten::randn_like", {torch::ones({3}), none, none, none, none, none});
}

}  // namespace
}  // namespace headrace::dispatch
