#include "headrace/pipeline/compiled/variant.h"

#include <algorithm>
#include <utility>

#include "headrace/base/dump.h"
#include "headrace/codegen/kernels.h"
#include "headrace/compile/decompose.h"
#include "headrace/graph/passes.h"

namespace headrace::pipeline {
namespace {

std::vector<int> stages_of(const std::vector<compile::Edge>& edges) {
  std::vector<int> stages;
  stages.reserve(edges.size());
  for (const compile::Edge& edge : edges) stages.push_back(edge.stage);
  return stages;
}

}  // namespace

Variant::Variant(graph::Capture capture, const graph::Cut& cut)
    : capture_(std::move(capture)), is_random_(capture_.is_random()) {
  if (codegen::can_build_kernels()) compile::decompose(capture_.graph);
  for (compile::Program& program :
       compile::Program::compile(capture_, compile::partition(capture_, cut))) {
    if (dumping(Dump::graph)) {
      dump(concat("stage ", stages_.size()), program.text(graph::Printer(capture_)));
    }
    Stage& stage = stages_.emplace_back(Stage{.program = std::move(program)});
    for (size_t pass = 0; pass < stage.senders.size(); ++pass) {
      stage.senders[pass] = stages_of(stage.program.section(pass).receives);
      stage.receivers[pass] = stages_of(stage.program.section(pass).sends);
    }
  }
}

const Variant& Variant::without(const std::vector<bool>& unused, const graph::Cut& cut) const {
  if (std::ranges::count(unused, true) == 0) return *this;
  std::unique_ptr<const Variant>& variant = narrowed_[unused];
  if (!variant) {
    graph::Capture capture = capture_;
    graph::drop_cotangents(capture, unused);
    variant = std::make_unique<const Variant>(std::move(capture), cut);
  }
  return *variant;
}

}  // namespace headrace::pipeline
