// Building strings.
#include "headrace/base/text.h"

#include <gtest/gtest.h>

#include <vector>

namespace headrace {
namespace {

TEST(Text, ConcatStreamsEveryPart) { EXPECT_EQ(concat("rank ", 2, ' ', 0.5), "rank 2 0.5"); }

TEST(Text, JoinSeparatesOnlyBetweenItems) {
  EXPECT_EQ(join(std::vector<int>{}), "");
  EXPECT_EQ(join(std::vector{1}), "1");
  EXPECT_EQ(join(std::vector{1, 2, 3}), "1, 2, 3");
  EXPECT_EQ(join(std::vector{"", "a"}, "|"), "|a");
}

TEST(Text, CountedAgreesWithItsNumber) {
  EXPECT_EQ(counted(0, "stage"), "0 stages");
  EXPECT_EQ(counted(1, "stage"), "1 stage");
  EXPECT_EQ(counted(1, "micro-batch"), "1 micro-batch");
  EXPECT_EQ(counted(2, "micro-batch"), "2 micro-batches");
}

}  // namespace
}  // namespace headrace
