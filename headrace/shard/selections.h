// Operators that only seem to mix the rows, since they select or permute them: by a mask or by
// indices that are known before the step, or by a sort that is later undone, as experts do.
#pragma once

#include <optional>

#include "headrace/shard/solver.h"

namespace headrace::shard {

/// Nothing unless the node is such a one. It may add to the state's conditions.
std::optional<Labelling> label_selection(Solver& solver, const Question& question,
                                         RowLayouts& state);

}  // namespace headrace::shard
