// Layouts, views and routes, against each rank's list of the elements that it holds.
#include <gtest/gtest.h>

#include <algorithm>
#include <set>

#include "headrace/base/error.h"
#include "headrace/layout/propagation.h"
#include "headrace/layout/route.h"
#include "headrace/layout/views.h"

namespace headrace::layout {
namespace {

const MeshShape kMesh{3, 4};

// In the order of the shard, by their places in the whole.
Sizes elements_of(const Layout& layout, const Coordinate& coordinate) {
  Sizes elements{0};
  for (const Division& division : layout.dims) {
    Sizes finer;
    for (const int64_t outer : elements) {
      for (const Range& range : ranges_of(division, coordinate)) {
        for (int64_t i = range.start; i < range.end(); ++i) {
          finer.push_back((outer * size_of(division)) + i);
        }
      }
    }
    elements = finer;
  }
  return elements;
}

std::vector<Layout> every_layout(const Sizes& sizes) {
  Placements choices{Replicate()};
  for (int64_t dim = 0; dim < std::ssize(sizes); ++dim) choices.emplace_back(Shard{dim});
  std::vector<Layout> layouts;
  for (const Placement& first : choices) {
    for (const Placement& second : choices) {
      layouts.push_back(layout_of({first, second}, sizes, kMesh));
    }
  }
  return layouts;
}

// What every layout of every shape of 24 elements becomes as `sizes`.
std::vector<ViewLayouts> every_reshape(const Sizes& sizes) {
  std::vector<ViewLayouts> all;
  for (const Sizes& from : std::vector<Sizes>{{24}, {2, 12}, {8, 3}, {3, 1, 8}, {2, 3, 4}}) {
    for (const Layout& layout : every_layout(from)) {
      all.push_back(follow_view(layout, views::view_groups(from, sizes), sizes));
    }
  }
  return all;
}

int64_t count_of(const Block& block) {
  int64_t count = 1;
  for (const std::vector<Run>& runs : block) {
    int64_t length = 0;
    for (const Run& run : runs) length += run.length;
    count *= length;
  }
  return count;
}

// The elements that the ranks of its group give one rank.
int64_t count_received(const Hop& hop, const Coordinate& receiver) {
  int64_t count = 0;
  for (const Coordinate& sender : coordinates_of(kMesh)) {
    const auto is_near = [&](int axis) {
      return has_axis(hop.axes, axis) || sender[axis] == receiver[axis];
    };
    const std::optional<Block> block = block_between(hop, sender, receiver);
    if (block && is_near(0) && is_near(1)) count += count_of(*block);
  }
  return count;
}

TEST(Layout, CutsAsChunkDoes) {
  const Layout layout = layout_of({Shard{0}, Shard{0}}, {13}, kMesh);
  EXPECT_EQ(elements_of(layout, {1, 2}), Sizes({9}));
  EXPECT_EQ(elements_of(layout, {1, 3}), Sizes());
  EXPECT_EQ(elements_of(layout, {2, 0}), Sizes({10}));
  EXPECT_EQ(describe(layout, kMesh), "[13] as [Shard(0), Shard(0)]");
}

TEST(Layout, AReshapeLeavesEachElementOnItsRank) {
  for (const Sizes& sizes : std::vector<Sizes>{{24}, {4, 6}, {6, 2, 2}, {1, 3, 8}}) {
    for (const auto& [input, output] : every_reshape(sizes)) {
      EXPECT_EQ(layout_of(placements_of(output, kMesh), sizes, kMesh), output);
      for (const Coordinate& coordinate : coordinates_of(kMesh)) {
        ASSERT_EQ(elements_of(input, coordinate), elements_of(output, coordinate))
            << describe(input, kMesh) << " to " << describe(output, kMesh);
      }
    }
  }
}

TEST(Layout, AHopGivesEachRankItsElementsOnce) {
  std::set<Layout> layouts;
  for (const ViewLayouts& each : every_reshape({4, 6})) layouts.insert(each.output);
  for (const Layout& from : layouts) {
    for (const Layout& to : every_layout({4, 6})) {
      for (const Hop& hop : route(from, to, kMesh)) {
        for (const Coordinate& receiver : {Coordinate{0, 0}, Coordinate{1, 2}, Coordinate{2, 1}}) {
          ASSERT_EQ(count_received(hop, receiver), product_of(to.local_sizes(receiver)))
              << describe(from, kMesh) << " to " << describe(to, kMesh);
        }
      }
    }
  }
}

TEST(Layout, ReducesWhileThePiecesAreSmall) {
  const Sizes sizes{1200, 1200};
  const auto hops =
      route(layout_of({Partial(), Shard{1}}, sizes, kMesh), Layout::replicated(sizes), kMesh);
  ASSERT_EQ(hops.size(), 2);
  EXPECT_EQ(hops[0].collective, Collective::all_reduce);
  EXPECT_EQ(hops[1].collective, Collective::all_gather);
}

TEST(Layout, ARuleMovesTheSmallerOperand) {
  const Sizes rows{6000, 120};
  const Sizes weight{120, 60};
  const std::vector<Operand> operands{{layout_of({Shard{0}, Shard{1}}, rows, kMesh)},
                                      {layout_of({Shard{1}, Shard{0}}, weight, kMesh)}};
  const Solution solution = *propagate(*parse_rule("ik,kj->ij", {rows, weight}), operands, kMesh);
  EXPECT_EQ(solution.operands[0], operands[0].layout);
  EXPECT_EQ(describe(*solution.operands[1], kMesh), "[120, 60] as [Replicate(), Shard(0)]");
  EXPECT_EQ(describe(solution.results[0], kMesh), "[6000, 60] as [Shard(0), Partial(sum)]");
  EXPECT_FALSE(propagate(*parse_rule("ik,jk->ij", {rows, weight}), operands, kMesh));
}

TEST(Layout, PrintsViewRules) {
  EXPECT_EQ(join(views::dim_map("view", {2, 3}, {{3, 2}})),
            "Split(Flatten(InputDim(0), InputDim(1)), [3, 2], 0), "
            "Split(Flatten(InputDim(0), InputDim(1)), [3, 2], 1)");
  EXPECT_THROW(views::view_groups({5}, {2, -1}), ArgumentError);
}

}  // namespace
}  // namespace headrace::layout
