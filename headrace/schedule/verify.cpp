// Finds the first fault in rows of actions and puts it into words.
#include "headrace/schedule/verify.h"

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>
#include <utility>

#include "headrace/base/error.h"
#include "headrace/schedule/accounting.h"
#include "headrace/schedule/sizes.h"

namespace headrace::schedule {
namespace {

constexpr int kUnplaced = -1;
constexpr std::string_view kWorkRule =
    "Each stage runs each micro-batch once: F, then either B, or I and W.";

/// The sizes that the largest numbers imply, with no stage placed yet.
Shape measure_rows(const Rows& rows) {
  std::int64_t stages = 0;
  std::int64_t microbatches = 0;
  for (size_t rank = 0; rank < rows.size(); ++rank) {
    if (rows[rank].empty()) {
      fail<ArgumentError>("Schedule: rank ", rank,
                          " has no actions. Give it a stage or remove its row.");
    }
    for (const Action& action : rows[rank]) {
      if (action.stage < 0 || action.microbatch < 0) {
        fail<ArgumentError>("Schedule: rank ", rank, " runs ", action,
                            ", but stages and micro-batches count from 0.");
      }
      stages = std::max(stages, std::int64_t{action.stage} + 1);
      microbatches = std::max(microbatches, std::int64_t{action.microbatch} + 1);
    }
  }
  if (rows.empty()) {
    fail<ArgumentError>("Schedule: there are no rows. Pass one list of actions per rank.");
  }
  // More rows than stages is left to `place_stages`, which can name the stage that they share.
  check_sizes("Schedule", 1, stages, microbatches);
  return {
      .placement = StageRanks(stages, kUnplaced),
      .microbatches = static_cast<int>(microbatches),
  };
}

void place_stages(const Rows& rows, StageRanks& placement) {
  for (int rank = 0; std::cmp_less(rank, rows.size()); ++rank) {
    for (const Action& action : rows[rank]) {
      const int owner = std::exchange(placement[action.stage], rank);
      if (owner != kUnplaced && owner != rank) {
        fail<ArgumentError>("Schedule: stage ", action.stage, " is on both rank ", owner,
                            " and rank ", rank, ", which runs ", action,
                            ". Keep all of a stage's actions on one rank.");
      }
    }
  }
}

/// Which action does each F, I and W, and where in its row it stands.
class Census {
 public:
  Census(const Rows& rows, const Shape& shape)
      : entries_(shape.placement.size(), shape.microbatches) {
    for (const auto& row : rows) {
      int position = 0;
      for (const Action& action : row) {
        claim(action, action, position);
        if (action.pass == Pass::backward) {
          claim(with_pass(action, Pass::weight_gradient), action, position);
        }
        ++position;
      }
    }
  }

  [[nodiscard]] bool has(const Action& work) const { return position(work) >= 0; }
  [[nodiscard]] int position(const Action& work) const { return entries_[work].position; }
  /// `work` as the schedule spells it: itself, or the B that contains it.
  [[nodiscard]] Action spelled(const Action& work) const {
    return with_pass(work, entries_[work].pass);
  }

 private:
  struct Entry {
    int position = -1;
    Pass pass = Pass::forward;
  };

  void claim(const Action& work, const Action& action, int position) {
    if (!has(work)) {
      entries_[work] = {.position = position, .pass = action.pass};
    } else if (spelled(work) == action) {
      fail<ArgumentError>("Schedule: ", action, " is repeated. ", kWorkRule);
    } else {
      fail<ArgumentError>("Schedule: ", action, " repeats work of ", spelled(work), ". ",
                          kWorkRule);
    }
  }

  ActionTable<Entry> entries_;
};

std::optional<Action> missing_after(const Action& forward, const Census& census) {
  const Action input = with_pass(forward, Pass::input_gradient);
  const Action weight = with_pass(forward, Pass::weight_gradient);
  if (!census.has(input)) {
    return census.has(weight) ? input : with_pass(forward, Pass::backward);
  }
  return census.has(weight) ? std::nullopt : std::optional(weight);
}

void check_complete(const Shape& shape, const Census& census) {
  for (int stage = 0; std::cmp_less(stage, shape.placement.size()); ++stage) {
    for (int microbatch = 0; microbatch < shape.microbatches; ++microbatch) {
      const Action forward{.stage = stage, .pass = Pass::forward, .microbatch = microbatch};
      if (const auto missing = census.has(forward) ? missing_after(forward, census) : forward) {
        fail<ArgumentError>("Schedule: ", *missing, " is missing. ", kWorkRule);
      }
    }
  }
}

/// Only actions of one rank have an order of their own.
void check_follows(const Action& action, const Action& needed, const StageRanks& placement,
                   const Census& census, std::string_view why = "") {
  const int rank = placement[action.stage];
  if (placement[needed.stage] == rank && census.position(needed) > census.position(action)) {
    fail<ArgumentError>("Schedule: rank ", rank, " runs ", census.spelled(action), " before ",
                        census.spelled(needed), ", which it needs", why, ". Move ",
                        census.spelled(action), " later.");
  }
}

void check_order(const Action& action, const StageRanks& placement, const Census& census) {
  if (const auto saver = saver_of(action)) {
    check_follows(action, *saver, placement, census);
  }
  if (const auto sender = sender_of(action, static_cast<int>(placement.size()))) {
    check_follows(action, *sender, placement, census);
  }
}

void check_skip_order(const Skip& skip, const Shape& shape, const Census& census) {
  const std::string why = concat(" for the skip from stage ", skip.from, " to stage ", skip.to);
  for (int microbatch = 0; microbatch < shape.microbatches; ++microbatch) {
    const Action from{skip.from, Pass::forward, microbatch};
    const Action to{skip.to, Pass::forward, microbatch};
    check_follows(to, from, shape.placement, census, why);
    check_follows(with_pass(from, Pass::input_gradient), with_pass(to, Pass::input_gradient),
                  shape.placement, census, why);
  }
}

/// `rank` is stuck. Each stuck rank waits for another, so following them leads into a cycle.
std::string describe_cycle(const Rows& rows, const StageRanks& placement, const Census& census,
                           std::span<const size_t> reached, int rank) {
  std::vector<std::string> waits;
  std::vector<std::optional<size_t>> seen_at(rows.size());
  while (!seen_at[rank]) {
    seen_at[rank] = waits.size();
    const Action& stuck = rows[rank][reached[rank]];
    const Action sender = sender_of(stuck, static_cast<int>(placement.size())).value_or(stuck);
    waits.push_back(concat("rank ", rank, " waits at ", stuck, " for ", census.spelled(sender),
                           " from rank ", placement[sender.stage]));
    rank = placement[sender.stage];
  }
  return join(std::span(waits).subspan(seen_at[rank].value_or(0)), "; ");
}

void check_progress(const Rows& rows, const Shape& shape, const Census& census) {
  const auto reached = walk(rows, shape.placement, shape.microbatches, [](int, const Action&) {});
  for (int rank = 0; std::cmp_less(rank, rows.size()); ++rank) {
    if (reached[rank] < rows[rank].size()) {
      fail<ArgumentError>(
          "Schedule: deadlock: ", describe_cycle(rows, shape.placement, census, reached, rank),
          ". Move one of the awaited actions ahead of its rank's wait.");
    }
  }
}

}  // namespace

Shape verify(const Rows& rows, std::span<const Skip> skips) {
  Shape shape = measure_rows(rows);
  place_stages(rows, shape.placement);
  const Census census(rows, shape);
  check_complete(shape, census);
  for (const auto& row : rows) {
    for (const Action& action : row) {
      check_order(action, shape.placement, census);
    }
  }
  check_skips("Schedule", skips, static_cast<int>(shape.placement.size()));
  for (const Skip& skip : skips) {
    check_skip_order(skip, shape, census);
  }
  check_progress(rows, shape, census);
  return shape;
}

}  // namespace headrace::schedule
