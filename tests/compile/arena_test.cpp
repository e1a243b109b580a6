// Reuse and release of a rank's buffers.
#include "headrace/compile/arena.h"

#include <gtest/gtest.h>

namespace headrace::compile {
namespace {

dispatch::TensorType floats(c10::IntArrayRef sizes) {
  return dispatch::TensorType::contiguous(sizes, c10::kFloat, c10::kCPU);
}

char* address(const at::Tensor& tensor) { return static_cast<char*>(tensor.data_ptr()); }

TEST(Arena, ReusesOnlyWhatNothingViews) {
  Arena arena;
  at::Tensor view = arena.allocate(floats({4, 4}))[0];
  const char* first = address(view);
  EXPECT_NE(address(arena.allocate(floats({4, 4}))), first);
  view.reset();
  EXPECT_EQ(address(arena.allocate(floats({2, 8}))), first);
  EXPECT_EQ(arena.bytes(), 2 * Arena::room_for(64));
}

TEST(Arena, FollowsAPlanUnlessThePlaceIsTaken) {
  Arena arena;
  arena.begin_step(/*planned=*/4096, /*unplanned=*/0);
  const at::Tensor first = arena.allocate(floats({16}), 0);
  EXPECT_EQ(address(arena.allocate(floats({16}), 1024)), address(first) + 1024);
  EXPECT_EQ(address(arena.allocate(floats({16}))), address(first) + 4096);
  EXPECT_EQ(address(arena.allocate(floats({16}), 64)), address(first) + 4096);
}

TEST(Arena, AllLengthsShareIt) {
  Arena arena;
  for (const int64_t length : {1024, 700, 900}) {
    arena.begin_step();
    const std::array tensors{arena.allocate(floats({length})),
                             arena.allocate(floats({4 * length}))};
    EXPECT_EQ(arena.bytes(), Arena::room_for(4096) + Arena::room_for(4 * 4096));
  }
}

TEST(Arena, GrowsAndShrinksAroundLiveTensors) {
  Arena arena;
  const at::Tensor early = arena.allocate(floats({5000})).fill_(1);
  at::Tensor large = arena.allocate(floats({100'000'000}));
  const at::Tensor late = arena.allocate(floats({5000})).fill_(2);
  large.reset();
  for (int step = 0; step < 16; ++step) {
    arena.begin_step();
    arena.allocate(floats({16})).fill_(3);
  }
  EXPECT_EQ(arena.bytes(), Arena::room_for(64));
  EXPECT_EQ(early.sum().item<float>(), 5000);
  EXPECT_EQ(late.sum().item<float>(), 10000);
}

TEST(Arena, TensorsOutliveIt) {
  const at::Tensor survivor = Arena().allocate(floats({16})).fill_(2);
  EXPECT_EQ(survivor.sum().item<float>(), 32);
}

}  // namespace
}  // namespace headrace::compile
