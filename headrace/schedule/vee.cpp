// Lays one micro-batch's path on a grid of ticks, and repeats it.
#include "headrace/schedule/vee.h"

#include <algorithm>
#include <array>
#include <bitset>
#include <optional>
#include <utility>
#include <vector>

#include "headrace/base/error.h"
#include "headrace/schedule/pack.h"
#include "headrace/schedule/placement.h"

namespace headrace::schedule {
namespace {

constexpr int kPeriod = 6;

/// When a stage runs each pass of micro-batch 0.
struct StageTicks {
  int forward = 0;
  int input_gradient = 0;
  int weight_gradient = 0;

  [[nodiscard]] StageTicks after(int microbatches) const {
    const int shift = kPeriod * microbatches;
    return {forward + shift, input_gradient + shift, weight_gradient + shift};
  }
};

using Block = std::vector<StageTicks>;

Block lay_path(const Vee& vee, int ranks, const Turns& turns) {
  const int stages = 2 * ranks;
  const auto reach = [&](int hops, int turn) {
    return hops < ranks ? hops * vee.down : (ranks - 1) * vee.down + turn + (hops - ranks) * vee.up;
  };
  const int back = reach(stages - 1, turns[0]) + turns[1];
  Block block(stages);
  for (int stage = 0; stage < stages; ++stage) {
    block[stage] = {reach(stage, turns[0]), back + reach(stages - 1 - stage, turns[2])};
  }
  return block;
}

/// Gives each W the first free tick after its I. False if the rank's F's and I's collide.
bool fit_weight_gradients(StageTicks& down, StageTicks& up) {
  std::bitset<kPeriod> taken;
  for (const int tick : {down.forward, up.forward, up.input_gradient, down.input_gradient}) {
    taken.set(tick % kPeriod);
  }
  if (taken.count() < 4) {
    return false;
  }
  for (StageTicks* stage : {&up, &down}) {
    stage->weight_gradient = stage->input_gradient;
    while (taken.test(stage->weight_gradient % kPeriod)) {
      ++stage->weight_gradient;
    }
    taken.set(stage->weight_gradient % kPeriod);
  }
  return true;
}

std::optional<Block> lay_block(const Vee& vee, int ranks, const Turns& turns) {
  Block block = lay_path(vee, ranks, turns);
  for (int rank = 0; rank < ranks; ++rank) {
    if (!fit_weight_gradients(block[rank], block[block.size() - 1 - rank])) {
      return std::nullopt;
    }
  }
  return block;
}

/// The most activations that a rank holds in the steady state, each from its F to its W.
int most_held(const Block& block) {
  int most = 0;
  for (size_t rank = 0; 2 * rank < block.size(); ++rank) {
    const std::array stages{block[rank], block[block.size() - 1 - rank]};
    for (int step = 0; step < kPeriod; ++step) {
      const int now = stages[0].weight_gradient + kPeriod + step;
      int held = 0;
      for (const StageTicks& stage : stages) {
        held += (now - stage.forward) / kPeriod - (now - stage.weight_gradient) / kPeriod;
      }
      most = std::max(most, held);
    }
  }
  return most;
}

/// Of the turns that repeat without collision, those that hold the least, then the quickest.
Block tightest_block(const Vee& vee, int ranks) {
  const auto size = [](const Block& block) {
    return std::pair(most_held(block), block.front().input_gradient);
  };
  std::optional<Block> best;
  for (int code = 0; code < kPeriod * kPeriod * kPeriod; ++code) {
    const Turns turns{1 + code / kPeriod / kPeriod, 1 + code / kPeriod % kPeriod,
                      1 + code % kPeriod};
    auto block = lay_block(vee, ranks, turns);
    if (block && (!best || size(*block) < size(*best))) {
      best = std::move(block);
    }
  }
  if (!best) {
    fail("vee_rows: strides ", vee.down, " and ", vee.up, " collide on ", counted(ranks, "rank"));
  }
  return std::move(*best);
}

/// How many forwards each stage can run before any backward. A rank's second stage takes as many
/// as it holds in the steady state, and its first takes the rest of the rank's room.
std::vector<int> warm_ups(const Block& block) {
  const int capacity = most_held(block);
  std::vector<int> counts;
  int count = capacity;
  for (size_t stage = 0; stage < block.size(); ++stage) {
    const size_t second = std::max(stage, block.size() - 1 - stage);
    const int held = (block[second].weight_gradient - block[second].forward) / kPeriod + 1;
    count = std::min(count, stage == second ? held : capacity - held);
    counts.push_back(count);
  }
  return counts;
}

/// The actions of each tick. A paired block runs B from a rank's first full cycle to its last F.
/// In any other, the warm-up's forwards go at full speed.
std::vector<std::vector<Action>> repeat_block(const Block& block, int microbatches, bool paired) {
  std::vector<std::vector<Action>> ticks(block.front().weight_gradient + kPeriod * microbatches);
  const std::vector<int> early = warm_ups(block);
  const int stages = static_cast<int>(block.size());
  for (int stage = 0; stage < stages; ++stage) {
    const int rank = std::min(stage, stages - 1 - stage);
    const int steady_from = block[rank].input_gradient - kPeriod;
    const int steady_to = block[stages - 1 - rank].forward + kPeriod * (microbatches - 1);
    for (int microbatch = 0; microbatch < microbatches; ++microbatch) {
      auto [forward, input, weight] = block[stage].after(microbatch);
      if (!paired && microbatch < early[stage]) {
        forward = std::min(forward, stage + 2 * microbatch);
      }
      ticks[forward].push_back({stage, Pass::forward, microbatch});
      if (paired && input > steady_from && input < steady_to) {
        ticks[input].push_back({stage, Pass::backward, microbatch});
      } else {
        ticks[input].push_back({stage, Pass::input_gradient, microbatch});
        ticks[weight].push_back({stage, Pass::weight_gradient, microbatch});
      }
    }
  }
  return ticks;
}

}  // namespace

Rows vee_rows(const Vee& vee, int ranks, int microbatches) {
  const Block block =
      vee.turns ? lay_block(vee, ranks, *vee.turns).value() : tightest_block(vee, ranks);
  return pack(repeat_block(block, microbatches, vee.paired), zigzag_placement(ranks, 2 * ranks),
              microbatches, most_held(block), vee.cool_down);
}

}  // namespace headrace::schedule
