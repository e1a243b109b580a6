// Reuse and release of a rank's buffers.
#include "headrace/compile/buffer_pool.h"

#include <gtest/gtest.h>

namespace headrace::compile {
namespace {

dispatch::TensorType floats(c10::IntArrayRef sizes) {
  return dispatch::TensorType::contiguous(sizes, c10::kFloat, c10::kCPU);
}

TEST(BufferPool, ReusesTheLastBufferThatNothingViews) {
  BufferPool pool;
  at::Tensor view = pool.allocate(floats({4, 4}))[0];
  const void* first = view.data_ptr();
  EXPECT_NE(pool.allocate(floats({4, 4})).data_ptr(), first);
  view.reset();
  EXPECT_EQ(pool.allocate(floats({2, 8})).data_ptr(), first);
  EXPECT_EQ(pool.bytes(), 128);
}

TEST(BufferPool, FreesSizesThatAreNoLongerAskedFor) {
  BufferPool pool;
  pool.allocate(floats({100}));
  at::Tensor held = pool.allocate(floats({10}));
  const auto step = [&] {
    pool.age();
    pool.allocate(floats({1}));
    return pool.bytes();
  };
  for (const int expected : {444, 444, 44}) EXPECT_EQ(step(), expected);
  held.reset();
  EXPECT_EQ(step(), 4);
}

TEST(BufferPool, OtherLengthsTakeOverTheBuffers) {
  BufferPool pool;
  const auto step = [&](int64_t length) {
    pool.age();
    const std::array tensors{pool.allocate(floats({length})), pool.allocate(floats({4 * length}))};
    return pool.bytes();
  };
  for (const int64_t length : {100, 70, 90}) EXPECT_EQ(step(length), 2000);
  EXPECT_EQ(step(150), 3000);
}

TEST(BufferPool, TensorsOutliveIt) {
  const at::Tensor survivor = BufferPool().allocate(floats({16})).fill_(2);
  EXPECT_EQ(survivor.sum().item<float>(), 32);
}

}  // namespace
}  // namespace headrace::compile
