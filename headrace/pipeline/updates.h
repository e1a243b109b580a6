// The model's writes to its buffers and arguments, which happen only if the whole call succeeds.
#pragma once

#include <vector>

#include "headrace/pipeline/batch.h"

namespace headrace::pipeline {

/// Refuses writes that micro-batches cannot reproduce, and gives the stages their own copy of
/// what is written, since a backward pass may follow the write.
void prepare_updates(const Call& call, Batch& batch);

struct Write {
  at::Tensor target;
  at::Tensor contents;
};

/// Once the stages have run. Changes nothing.
std::vector<Write> collect_updates(Batch& batch, bool deferred_batch_norm);

void apply_updates(const std::vector<Write>& writes);

}  // namespace headrace::pipeline
