// Proves that rows of actions do all of a step's work once and cannot deadlock.
#pragma once

#include <span>

#include "headrace/schedule/placement.h"
#include "headrace/schedule/skip.h"
#include "headrace/schedule/walk.h"

namespace headrace::schedule {

struct Shape {
  StageRanks placement;
  int microbatches = 0;
};

/// Each stage must stay on one rank and run, for each micro-batch, F and then either B, or I and
/// then W. Sends never block. Takes linear time. Throws `ArgumentError` naming the first fault.
///
/// Rows that are valid stay so under any skips, since the chain of stages implies their order. In
/// rows that are not, a skip can name the fault more directly.
Shape verify(const Rows& rows, std::span<const Skip> skips = {});

}  // namespace headrace::schedule
