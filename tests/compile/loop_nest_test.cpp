// How loops are placed in an operator's space, and split or cut to fit it.
#include "headrace/compile/loop_nest.h"

#include <gmock/gmock.h>

namespace headrace::compile {
namespace {

using ::testing::ElementsAre;

std::optional<LoopMap> locate_flat(LoopNest& nest, c10::IntArrayRef sizes,
                                   c10::IntArrayRef layout) {
  return nest.locate(nest.flat(true, true), sizes, layout);
}

TEST(LoopNest, FollowsMemoryOrder) {
  LoopNest nest({.sizes = {4, 1, 3}, .order = {1, 4, 4}});
  EXPECT_THAT(nest.sizes(), ElementsAre(3, 4));
  const LoopMap placement = locate_flat(nest, {4, 1, 3}, {1, 0, 4}).value();
  EXPECT_THAT(placement.follow({.strides = {3, 0, 1}}).strides, ElementsAre(1, 3));
}

TEST(LoopNest, SplitsALoopThatSpansTwoDimensions) {
  LoopNest nest({.sizes = {2, 12}, .order = {12, 1}});
  EXPECT_FALSE(locate_flat(nest, {6, 4}, {4, 1}));
  EXPECT_TRUE(nest.was_refined());
  EXPECT_THAT(nest.sizes(), ElementsAre(2, 3, 4));
  EXPECT_THAT(locate_flat(nest, {6, 4}, {4, 1}).value().steps, ElementsAre(3, 1, 1));
}

TEST(LoopNest, GivesUpOnShapesWithNoLoopsInCommon) {
  LoopNest nest({.sizes = {6, 4}, .order = {4, 1}});
  EXPECT_FALSE(locate_flat(nest, {4, 6}, {6, 1}));
  EXPECT_FALSE(nest.was_refined());
}

TEST(LoopNest, CutsAtThePiecesOfAConcatenationButNotAcrossASum) {
  const Formula joined{.sizes = {2, 7}, .order = {7, 1}, .joined = 1, .bounds = {3}};
  LoopNest nest(joined);
  EXPECT_FALSE(nest.piece(joined, locate_flat(nest, {2, 7}, {7, 1}).value()));
  ASSERT_EQ(nest.segments(), 2U);
  nest.enter(1);
  EXPECT_THAT(nest.sizes(), ElementsAre(2, 4));
  EXPECT_EQ(nest.piece(joined, locate_flat(nest, {2, 7}, {7, 1}).value()), 1U);

  LoopNest rows({.sizes = {2, 7}, .order = {7, 1}, .reduced = 0b10});
  EXPECT_FALSE(rows.piece(joined, locate_flat(rows, {2, 7}, {7, 1}).value()));
  EXPECT_FALSE(rows.was_refined());
}

}  // namespace
}  // namespace headrace::compile
