// Minimum cuts, against trying every cut.
#include "headrace/base/max_flow.h"

#include <gmock/gmock.h>

#include <random>

#include "headrace/base/error.h"

namespace headrace {
namespace {

struct Pipe {
  unsigned from;
  unsigned to;
  int64_t capacity;
};

// A bit of `with_sink` per vertex.
int64_t capacity_of(const std::vector<Pipe>& pipes, unsigned with_sink) {
  int64_t capacity = 0;
  for (const Pipe& pipe : pipes) {
    if ((with_sink >> pipe.from & 1U) < (with_sink >> pipe.to & 1U)) capacity += pipe.capacity;
  }
  return capacity;
}

TEST(FlowNetwork, FindsTheCheapestCutNearestTheSink) {
  constexpr unsigned kVertices = 9;
  constexpr unsigned kSinkBit = 1U << unsigned{FlowNetwork::kSink};
  for (unsigned seed = 0; seed < 500; ++seed) {
    std::mt19937 random(seed);
    const auto below = [&](unsigned limit) { return static_cast<unsigned>(random() % limit); };
    FlowNetwork network;
    for (unsigned vertex = 2; vertex < kVertices; ++vertex) network.add_vertex();
    std::vector<Pipe> pipes(below(40));
    for (Pipe& pipe : pipes) {
      pipe = {.from = below(kVertices), .to = below(kVertices), .capacity = below(6)};
      network.add_edge(static_cast<int>(pipe.from), static_cast<int>(pipe.to), pipe.capacity);
    }
    const FlowNetwork::Cut cut = std::move(network).minimum_cut();
    unsigned found = 0;
    for (unsigned vertex = 0; vertex < kVertices; ++vertex) {
      if (cut.with_sink[vertex]) found |= 1U << vertex;
    }
    ASSERT_EQ(found & 3U, kSinkBit) << "seed " << seed;
    ASSERT_EQ(capacity_of(pipes, found), cut.capacity) << "seed " << seed;
    for (unsigned other = kSinkBit; other < 1U << kVertices; other += 4) {
      const bool contains_found = (other & found) == found;
      ASSERT_GE(capacity_of(pipes, other), cut.capacity + (contains_found ? 0 : 1))
          << "seed " << seed;
    }
  }
}

// Too deep for a recursion, and too long for a search per path.
TEST(FlowNetwork, CutsALongChainWithManyWaysOut) {
  constexpr int kLength = 300'000;
  FlowNetwork network;
  int last = FlowNetwork::kSource;
  for (int i = 0; i < kLength; ++i) {
    const int next = network.add_vertex();
    network.add_edge(last, next);
    network.add_edge(next, FlowNetwork::kSink, 3);
    last = next;
  }
  EXPECT_EQ(std::move(network).minimum_cut().capacity, 3 * kLength);
}

TEST(FlowNetwork, RefusesToCutAnUnlimitedEdge) {
  FlowNetwork network;
  network.add_edge(FlowNetwork::kSource, FlowNetwork::kSink);
  EXPECT_THROW(std::move(network).minimum_cut(), Error);
}

}  // namespace
}  // namespace headrace
