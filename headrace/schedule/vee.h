// The building block of the families whose stages go down the ranks and back up, in a V.
#pragma once

#include <array>
#include <optional>

#include "headrace/schedule/pack.h"
#include "headrace/schedule/walk.h"

namespace headrace::schedule {

/// The ticks that a path takes to turn: F at the last rank, F into I, and I at the last rank.
using Turns = std::array<int, 3>;

/// The path of one micro-batch, which repeats every six ticks: one for each F, I and W of a rank's
/// two stages. A rank holds a micro-batch for as long as the path is away, so the strides set the
/// memory. See Qi et al., "Pipeline Parallelism with Controllable Memory". With strides 2 and 1:
///
///     rank 0   F . . . . . . F . . . I . . . . . . I
///     rank 1   . . F . . . F . . . . . . I . . . I
///     rank 2   . . . . F F . . . . . . . . . I I
struct Vee {
  /// The ticks from one rank to the next, away from rank 0 and back towards it.
  int down = 1;
  int up = 1;
  /// By default those that hold the least memory.
  std::optional<Turns> turns = std::nullopt;
  CoolDown cool_down = CoolDown::early;
  /// The steady state runs B's, each paired with an F of the rank's other stage. The path must
  /// leave the tick after each I free.
  bool paired = false;
};

/// Rank r holds stages r and 2 * `ranks` - 1 - r.
Rows vee_rows(const Vee& vee, int ranks, int microbatches);

}  // namespace headrace::schedule
