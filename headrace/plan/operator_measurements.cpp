#include "headrace/plan/operator_measurements.h"

#include <ATen/Parallel.h>

#include <memory>
#include <numeric>

#include "headrace/base/progress.h"
#include "headrace/compile/matmul.h"
#include "headrace/compile/program.h"
#include "headrace/dispatch/random.h"
#include "headrace/graph/cost.h"
#include "headrace/graph/dry_run.h"
#include "headrace/graph/signature.h"
#include "headrace/plan/measurements.h"

namespace headrace::plan {
namespace {

using graph::Node;
using graph::ValueId;

constexpr double kMostMeasuredBytes = 256e6;

// The same in every process.
std::string key_of(const graph::Graph& graph, const Node& node) {
  graph::Signature key;
  key.add_text(concat(node.op.operator_name()));
  for (const c10::IValue& argument : graph::phantom_arguments(node))
    key.add(argument, /*with_numbers=*/false);
  key.add(graph.type(node.output()));
  key.add(at::get_num_threads());
  return std::move(key).take();
}

// Zeros would leave every group of a grouped matmul empty.
void fill_groups_evenly(const Node& node, const at::Tensor& ends) {
  const int64_t size = node.operand(0)->type.sizes[node.operand(1)->type.dim() == 3 ? 0 : 1];
  for (int64_t i = 0; i < ends.size(0); ++i) ends[i].fill_((i + 1) * size / ends.size(0));
}

// `measure` is given what runs the step, whose results have places in `arena` as in a memory plan.
double on_zeros(const graph::Graph& graph, const Node& node, compile::Arena& arena,
                c10::function_ref<double(c10::function_ref<void()>, int64_t planned)> measure) {
  const dispatch::Bypass bypass;
  const std::unique_ptr<compile::Step> step =
      compile::make_step(graph, node, /*is_verbatim=*/false);
  std::vector<int> slots(graph.values.size());
  std::iota(slots.begin(), slots.end(), 0);
  std::vector<int64_t> offsets(slots.size(), compile::Arena::kAnywhere);
  int64_t planned = 0;
  for (const ValueId output : step->writes) {
    offsets[output] = planned;
    planned += compile::Arena::room_for(graph.type(output).extent_bytes());
  }
  arena.begin_step(planned);
  compile::Frame frame(slots.size());
  const compile::Context context{.arena = &arena, .offsets = offsets};
  compile::Machine machine(slots, slots, frame, context);
  try {
    for (const ValueId input : step->reads)
      machine.set(input, dispatch::allocate(graph.type(input)).zero_());
    if (compile::GroupedMatmul::is(node)) fill_groups_evenly(node, machine.read(*node.operand(2)));
    const auto run = [&] {
      for (const ValueId output : step->writes) machine.take(output);
      machine.run(*step);
    };
    return measure(run, planned);
  } catch (const std::exception&) {
    return 0;
  }
}

}  // namespace

double measure_time(const graph::Graph& graph, const Node& node) {
  return measured(key_of(graph, node), [&] {
    Progress::note("timing operators");
    const auto turn = dispatch::lock_generator();  // another rank may still be tracing
    const dispatch::GeneratorRewind rewind(dispatch::default_generator());
    compile::Arena arena;
    return on_zeros(graph, node, arena, [&](c10::function_ref<void()> run, int64_t /*planned*/) {
      return best_time(graph.type(node.output()).device, run);
    });
  });
}

int64_t measure_workspace(const graph::Graph& graph, const Node& node, int64_t estimate) {
  if (graph::DryRun::is_for_gpu() || graph::bytes_moved(graph, node) > kMostMeasuredBytes)
    return estimate;
  const double bytes = measured(key_of(graph, node) + " workspace", [&] {
    compile::Arena arena;
    return on_zeros(graph, node, arena, [&](c10::function_ref<void()> run, int64_t planned) {
      run();
      run();  // which knows where its results go
      return static_cast<double>(std::max<int64_t>(arena.bytes() - planned, 1));
    });
  });
  return bytes > 0 ? static_cast<int64_t>(bytes) : estimate;
}

}  // namespace headrace::plan
