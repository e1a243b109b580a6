// Which weights a rank gathers and which gradients it sums, and when.
#include "headrace/schedule/buckets.h"

#include <algorithm>
#include <map>

#include "headrace/schedule/generate.h"
#include "tests/schedule/support.h"

namespace headrace::schedule {
namespace {

using Traffic = std::map<Collective::Kind, int64_t>;

constexpr int kLayers = 100;
constexpr int64_t kLayerBytes = 5'000'000;
constexpr int64_t kModelBytes = kLayers * kLayerBytes;
constexpr auto kGather = Collective::Kind::all_gather;
constexpr auto kScatter = Collective::Kind::reduce_scatter;

// One stage, whose backward pass reads each weight again.
std::vector<Use> uses_of_layers(int microbatches, Collective::Kind sum = kScatter) {
  std::vector<Use> uses;
  for (int i = 0; i < microbatches; ++i) {
    for (int layer = 0; layer < kLayers && sum == kScatter; ++layer)
      uses.push_back(
          {{0, Pass::forward, i}, {.kind = kGather, .entry = layer, .bytes = kLayerBytes}});
    for (int layer = kLayers - 1; layer >= 0; --layer) {
      for (const auto kind : {kGather, sum}) {
        if (kind != kGather || sum == kScatter)
          uses.push_back(
              {{0, Pass::input_gradient, i}, {.kind = kind, .entry = layer, .bytes = kLayerBytes}});
      }
    }
  }
  return uses;
}

// Each weight has been gathered when it is read, and each term is followed by a sum.
Traffic checked_traffic(const std::vector<Use>& uses, const BucketPlan& plan) {
  EXPECT_TRUE(std::ranges::is_sorted(plan.buckets, {}, &Bucket::due));
  for (size_t i = 0; i < uses.size(); ++i) {
    const Bucket& bucket = plan.buckets.at(plan.origins[i].bucket);
    EXPECT_EQ(bucket.payloads.at(plan.origins[i].payload), uses[i].payload);
    EXPECT_TRUE(bucket.gathers() ? bucket.due <= i : bucket.due >= i);
  }
  Traffic traffic;
  for (const Bucket& bucket : plan.buckets) {
    for (const Payload& payload : bucket.payloads) traffic[payload.kind] += payload.bytes;
  }
  return traffic;
}

TEST(Buckets, WithNoMemoryToSpareARankHoldsAFewLayers) {
  const std::vector<Use> uses = uses_of_layers(4);
  const BucketPlan plan = plan_buckets(uses, 0);
  Traffic traffic = checked_traffic(uses, plan);
  EXPECT_LE(plan.peak_bytes, 12 * kLayerBytes);
  EXPECT_LE(traffic[kGather], 4 * 2 * kModelBytes);
  EXPECT_EQ(traffic[kScatter], 4 * kModelBytes);
}

TEST(Buckets, AWeightIsGatheredBeforeTheOneBeforeItIsRead) {
  const BucketPlan plan = plan_buckets(uses_of_layers(1), 0);
  for (size_t use = 1; use < kLayers; ++use)
    EXPECT_EQ(plan.buckets[plan.origins[use].bucket].due, use - 1);
}

TEST(Buckets, MoreMemoryMeansLessTrafficUntilAllTravelsOnce) {
  const std::vector<Use> uses = uses_of_layers(4);
  int64_t before = 12 * kModelBytes;
  for (int64_t quarters = 1; quarters <= 9; ++quarters) {
    const int64_t spare = quarters * kModelBytes / 4;
    const BucketPlan plan = plan_buckets(uses, spare);
    Traffic traffic = checked_traffic(uses, plan);
    EXPECT_LE(plan.peak_bytes, spare);
    EXPECT_LT(traffic[kGather] + traffic[kScatter], before);
    before = traffic[kGather] + traffic[kScatter];
  }
  EXPECT_EQ(before, 2 * kModelBytes);
}

TEST(Buckets, AnAllReduceComesOnceAfterTheLastTerm) {
  const std::vector<Use> uses = uses_of_layers(3, Collective::Kind::all_reduce);
  const BucketPlan plan = plan_buckets(uses, 0);
  EXPECT_EQ(checked_traffic(uses, plan), (Traffic{{Collective::Kind::all_reduce, kModelBytes}}));
  EXPECT_EQ(plan.buckets.size(), kLayers / 5);
}

TEST(Buckets, ReplicasWithOtherUsesEachFindTheirsInThoseOfAll) {
  const std::vector<Action> runs = runs_of(make_schedule("1f1b", 1, 3), 0, {.microbatches = 3});
  for (int seed = 0; seed < 20; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    std::vector<std::vector<Use>> lists(3);
    for (std::vector<Use>& list : lists) {
      list = uses_of_layers(draw_between(random, 1, 3));
      std::shuffle(list.begin(), list.begin() + 10, random);
      std::erase_if(list, [&](const Use&) { return draw_between(random, 0, 9) == 0; });
    }
    const std::vector<Use> all = merge_uses(runs, lists);
    for (const std::vector<Use>& list : lists)
      EXPECT_EQ(locate_uses(list, all).size(), list.size());
    checked_traffic(all, plan_buckets(all, seed * kModelBytes / 10));
  }
  const std::vector<std::vector<Use>> prefixes{uses_of_layers(1), uses_of_layers(3)};
  EXPECT_EQ(merge_uses(runs, prefixes).size(), prefixes[1].size());
}

}  // namespace
}  // namespace headrace::schedule
