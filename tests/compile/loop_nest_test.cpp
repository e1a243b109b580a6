// Which loops pointwise operators need, and when they can share them.
#include "headrace/compile/loop_nest.h"

#include <ATen/ops/empty.h>
#include <gmock/gmock.h>

namespace headrace::compile {
namespace {

using graph::TensorType;
using ::testing::ElementsAre;

TensorType dense(c10::IntArrayRef sizes) { return TensorType::of(at::empty(sizes)); }

LoopNest nest_of(const TensorType& input, const TensorType& output) {
  return LoopNest({.output = {.type = output}, .inputs = {{.type = input}}});
}

TEST(LoopNest, HasTheFewestLoopsWithFixedStrides) {
  const TensorType output = dense({2, 3, 4});
  EXPECT_THAT(nest_of(output, output).sizes(), ElementsAre(24));
  EXPECT_THAT(nest_of(dense({}), dense({})).sizes(), ElementsAre(1));
  const LoopNest bias = nest_of(dense({4}), output);
  EXPECT_THAT(bias.sizes(), ElementsAre(6, 4));
  EXPECT_THAT(bias.strides(dense({4}), output), ElementsAre(0, 1));
  EXPECT_THAT(nest_of(dense({3, 1}), output).strides(dense({3, 1}), output), ElementsAre(0, 1, 0));
}

TEST(LoopNest, FollowsTheOutputsMemoryOrder) {
  const TensorType transposed = TensorType::of(at::empty({3, 4}).t());
  const LoopNest nest = nest_of(dense({4, 3}), transposed);
  EXPECT_THAT(nest.sizes(), ElementsAre(3, 4));
  EXPECT_THAT(nest.strides(dense({4, 3}), transposed), ElementsAre(1, 3));
  EXPECT_TRUE(reads_in_step(transposed, transposed));
  EXPECT_FALSE(reads_in_step(dense({4, 3}), transposed));
}

TEST(LoopNest, JoinsOnlyWhereEachCountDividesTheNext) {
  const auto rows = [](int64_t count, int64_t size) {
    return nest_of(dense({size}), dense({count, size}));
  };
  EXPECT_THAT(rows(6, 4).joined(rows(2, 12)).value().sizes(), ElementsAre(2, 3, 4));
  EXPECT_FALSE(rows(6, 4).joined(rows(4, 6)));
  EXPECT_FALSE(rows(6, 4).joined(rows(3, 4)));
}

}  // namespace
}  // namespace headrace::compile
