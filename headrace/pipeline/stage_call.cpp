#include "headrace/pipeline/stage_call.h"

#include "headrace/pipeline/microbatch.h"
#include "headrace/pipeline/stash.h"

namespace headrace::pipeline {
namespace {

std::vector<graph::NamedTensor> example_arguments(const Call& example) {
  return named_arguments(example, split(example, 1)[0].arguments);
}

}  // namespace

std::vector<graph::StageSignature> find_stages(const Call& example) {
  const Stash stash;
  return graph::find_stages(example.subject, example_arguments(example));
}

Call stage_call(const Call& example, int stage, const graph::Tensors& inputs) {
  Call call = example;
  call.inputs.clear();
  for (const at::Tensor& input : inputs) {
    call.inputs.push_back({.name = concat("input", call.inputs.size()), .tensor = input});
  }
  call.trace = [example, stage](const std::vector<graph::NamedTensor>& own, uint64_t seed) {
    return graph::trace_stage(example.subject, example_arguments(example), stage, own, seed);
  };
  return call;
}

}  // namespace headrace::pipeline
