#include "headrace/compile/kernel_plan.h"

#include <algorithm>
#include <deque>
#include <tuple>
#include <unordered_map>
#include <utility>

#include "headrace/codegen/loop.h"
#include "headrace/compile/operands.h"

namespace headrace::compile {
namespace {

using codegen::Opcode;

constexpr int kUnplanned = -1;
// Beyond these a kernel takes long to build and spills its registers.
constexpr size_t kMostInstructions = 256;
constexpr size_t kMostOperands = 24;
// Vectors are mostly empty in shorter lines, which matters in a kernel with more points than this.
constexpr int64_t kShortLine = 4;
constexpr int64_t kFewPoints = 4096;
// One thread or block takes a whole row, where ATen would share out a few long ones.
constexpr int64_t kFewRows = 4;
constexpr int64_t kFewGpuRows = 64;
constexpr int64_t kLongRow = 1U << 18U;

bool has_costly(std::span<const codegen::Instruction> body) {
  return std::ranges::any_of(body, codegen::is_costly, &codegen::Instruction::opcode);
}

// The formula that makes a value.
struct Origin {
  const Formula* formula;
  const Formula::Result* result;
};

// One formula under one placement of the loops, with the instructions that it has become so far.
struct Instance {
  const Formula* formula;
  LoopMap placement;
  std::vector<int> emitted;
};

// Emits one launch, pulling in what its stores need. Fails as `LoopNest::locate` does.
class Inliner {
 public:
  Inliner(const graph::Graph& graph, const std::unordered_map<graph::ValueId, Origin>& origins,
          LoopNest& nest)
      : graph_(graph), origins_(origins), nest_(nest), builder_(nest.sizes()) {}

  [[nodiscard]] const c10::DimVector& sizes() const { return builder_.sizes(); }

  /// For the segment that the nest is in.
  bool store(const Origin& origin) {
    const auto& [formula, result] = origin;
    std::optional<LoopMap> placement;
    if (result->sums_columns) {
      placement = nest_.locate(nest_.flat(true, true), formula->sizes, formula->order);
    } else {
      const graph::TensorType& type = graph_.type(result->walk.value);
      const bool is_whole = type.numel() == nest_.points();
      if (!is_whole && type.numel() * nest_.count(LoopNest::Role::row) != nest_.points())
        return false;
      placement = nest_.locate(nest_.flat(true, is_whole), formula->sizes,
                               type.is_dense() ? result->walk.strides : formula->order);
    }
    const int value = placement ? compute(origin, *placement) : kUnplanned;
    if (value == kUnplanned) return false;
    builder_.store(placement->follow(result->walk), value, result->sums_columns);
    return true;
  }

  /// Adds how many points each formula is computed at, but for once a row.
  void count_work(std::unordered_map<const Formula*, int64_t>& work) const {
    for (const Instance& instance : instances_) {
      if (nest_.moves_within_row(instance.placement))
        work[instance.formula] += c10::multiply_integers(sizes());
    }
  }

  Launch finish() && { return std::move(builder_).finish(nest_); }

 private:
  Instance& instance_of(const Formula& formula, const LoopMap& placement) {
    for (Instance& instance : instances_) {
      if (instance.formula == &formula && instance.placement == placement) return instance;
    }
    return instances_.emplace_back(&formula, placement,
                                   std::vector(formula.body.size(), kUnplanned));
  }

  int compute(const Origin& origin, const LoopMap& placement) {
    const std::optional<size_t> piece = nest_.piece(*origin.formula, placement);
    if (!piece || instances_.size() > kMostInstructions) return kUnplanned;
    return emit(instance_of(*origin.formula, placement), origin.result->pieces[*piece]);
  }

  int emit(Instance& instance, int index) {
    if (instance.emitted[index] == kUnplanned) {
      instance.emitted[index] = translate(instance, instance.formula->body[index]);
    }
    return instance.emitted[index];
  }

  int translate(Instance& instance, codegen::Instruction instruction) {
    const Formula& formula = *instance.formula;
    if (instruction.opcode == Opcode::scalar)
      return builder_.scalar(formula.scalars[instruction.a], instruction.type);
    if (instruction.opcode == Opcode::load) {
      return read(instance.placement.follow(formula.inputs[instruction.a]), instruction.type);
    }
    Instance* const source =
        codegen::is_reduction(instruction.opcode) ? whole_row(instance) : &instance;
    if (source == nullptr) return kUnplanned;
    for (int* argument : {&instruction.a, &instruction.b, &instruction.c}) {
      if (*argument < 0) continue;
      *argument = emit(*source, *argument);
      if (*argument == kUnplanned) return kUnplanned;
    }
    return builder_.add(instruction);
  }

  int read(const Walk& walk, codegen::Type type) {
    const auto found = origins_.find(walk.value);
    if (found == origins_.end()) return builder_.load(walk, type);
    const auto& [formula, result] = found->second;
    const graph::TensorType& stored = graph_.type(walk.value);
    if (result->sums_columns || kernel_type(stored.dtype) != type || !stored.is_dense())
      return kUnplanned;
    const auto placement = nest_.locate(walk, formula->sizes, result->walk.strides);
    return placement ? compute(found->second, *placement) : kUnplanned;
  }

  // The same row of the formula, with the loops of the kernel's row running over all of it.
  Instance* whole_row(const Instance& instance) {
    const Formula& formula = *instance.formula;
    c10::DimVector layout = repeated(formula.sizes.size(), 0);
    int64_t count = 1;
    for (size_t d = layout.size(); d-- > 0;) {
      if (!formula.reduced[d]) continue;
      count *= formula.sizes[d];
      layout[d] = 1;
      for (size_t e = 0; e < layout.size(); ++e) {
        if (formula.reduced[e] && formula.order[e] < formula.order[d])
          layout[d] *= formula.sizes[e];
      }
    }
    if (count != nest_.count(LoopNest::Role::row) || formula.points() != nest_.points())
      return nullptr;
    std::optional<LoopMap> row = nest_.locate(nest_.flat(false, true), formula.sizes, layout);
    if (!row) return nullptr;
    for (size_t d = 0; d < layout.size(); ++d) {
      if (!formula.reduced[d]) row->first[d] = instance.placement.first[d];
    }
    for (size_t k = 0; k < nest_.depth(); ++k) {
      const int64_t d = instance.placement.dims[k];
      if (d < 0 || formula.reduced[d]) continue;
      if (nest_.role(k) == LoopNest::Role::row) return nullptr;
      row->dims[k] = d;
      row->steps[k] = instance.placement.steps[k];
    }
    return &instance_of(formula, *row);
  }

  const graph::Graph& graph_;
  const std::unordered_map<graph::ValueId, Origin>& origins_;
  LoopNest& nest_;
  LaunchBuilder builder_;
  std::deque<Instance> instances_;
};

// Whether the loop suits the emitters, and is not known to be slower than its operators apart.
bool is_worthwhile(const Launch& launch, std::span<const Formula* const> formulas,
                   c10::Device device) {
  const codegen::Loop& loop = launch.loop;
  const auto is_strided = [](const auto& each) { return each.access == codegen::Access::strided; };
  const bool gathers =
      std::ranges::any_of(loop.inputs, is_strided) || std::ranges::any_of(loop.outputs, is_strided);
  const int64_t points = c10::multiply_integers(launch.sizes);
  const bool is_short = launch.sizes.back() < kShortLine && points > kFewPoints;
  if (loop.body.size() > kMostInstructions || launch.operands.size() > kMostOperands) return false;
  if (codegen::reduces_rows(loop.body) || codegen::sums_columns(loop)) {
    const int64_t few = device.is_cpu() ? kFewRows : kFewGpuRows;
    const bool is_serial = launch.row_size() > kLongRow && points < few * launch.row_size();
    return !gathers && !is_short && !is_serial &&
           std::ranges::none_of(loop.outputs, [](const codegen::Output& output) {
             return output.accumulates && output.access != codegen::Access::contiguous;
           });
  }
  if (formulas.size() > 1) return !(is_short && has_costly(loop.body));
  // ATen reads across rows better, in tiles. It gets only what it rounds alike, since another copy
  // of the operator may be in a kernel.
  const auto computed = std::ranges::count_if(
      loop.body, [](const codegen::Instruction& each) { return each.opcode > Opcode::cast; });
  return !(gathers || is_short) || computed > 1 || has_costly(loop.body);
}

class KernelPlanner {
 public:
  KernelPlanner(const graph::Graph& graph, std::span<const Formula* const> formulas,
                c10::function_ref<bool(graph::ValueId)> is_needed)
      : graph_(graph), formulas_(formulas) {
    for (const Formula* formula : formulas) {
      for (const Formula::Result& result : formula->results) {
        origins_.emplace(result.walk.value, Origin{formula, &result});
        if (is_needed(result.walk.value)) stored_.push_back({formula, &result});
      }
    }
  }

  std::optional<KernelPlan> run() {
    if (stored_.empty()) return std::nullopt;
    LoopNest nest(anchor());
    std::optional<KernelPlan> plan = attempt(nest);
    while (!plan && nest.was_refined()) plan = attempt(nest);
    return plan;
  }

 private:
  // One that reduces rows, else one that sums columns, else the largest that is stored.
  [[nodiscard]] const Formula& anchor() const {
    for (const Formula* formula : formulas_) {
      if (formula->reduced.any()) return *formula;
    }
    return *std::ranges::max(stored_, {}, [](const Origin& origin) {
              return std::tuple(origin.result->sums_columns, origin.formula->points());
            }).formula;
  }

  // Before any loop is cut, since those that are summed must not be.
  bool assign_roles(LoopNest& nest) const {
    return nest.segments() > 1 || std::ranges::all_of(stored_, [&](const Origin& origin) {
             const auto& [formula, result] = origin;
             if (!result->sums_columns) return true;
             if (formula->points() != nest.points()) return false;
             const auto placement =
                 nest.locate(nest.flat(true, true), formula->sizes, formula->order);
             return placement && nest.sum_into(placement->follow(result->walk));
           });
  }

  std::optional<KernelPlan> attempt(LoopNest& nest) const {
    if (!assign_roles(nest)) return std::nullopt;
    std::deque<Inliner> inliners;
    for (size_t segment = 0; segment < nest.segments(); ++segment) {
      nest.enter(segment);
      const auto alike = std::ranges::find(inliners, nest.sizes(), &Inliner::sizes);
      Inliner& inliner =
          alike != inliners.end() ? *alike : inliners.emplace_back(graph_, origins_, nest);
      for (const Origin& origin : stored_) {
        if (!inliner.store(origin)) return std::nullopt;
      }
    }
    if (repeats_work(inliners)) return std::nullopt;
    const c10::Device device = graph_.type(stored_[0].result->walk.value).device;
    KernelPlan plan{.terms = nest.count(LoopNest::Role::summed)};
    for (Inliner& inliner : inliners) {
      plan.launches.push_back(std::move(inliner).finish());
      if (!is_worthwhile(plan.launches.back(), formulas_, device)) return std::nullopt;
    }
    for (const auto& [formula, result] : stored_) {
      plan.stored.push_back({result->walk.value, result->sums_columns, result->divisor});
    }
    return plan;
  }

  // Computing a cheap value twice costs less than a trip through memory.
  static bool repeats_work(const std::deque<Inliner>& inliners) {
    std::unordered_map<const Formula*, int64_t> work;
    for (const Inliner& inliner : inliners) inliner.count_work(work);
    return std::ranges::any_of(work, [](const auto& entry) {
      const auto& [formula, points] = entry;
      const auto positions = std::ranges::count(formula->inputs, kPositions, &Walk::value);
      return std::ssize(formula->inputs) > positions &&
             points > formula->points() * (has_costly(formula->body) ? 1 : 2);
    });
  }

  const graph::Graph& graph_;
  std::span<const Formula* const> formulas_;
  std::unordered_map<graph::ValueId, Origin> origins_;
  std::vector<Origin> stored_;
};

}  // namespace

std::optional<KernelPlan> plan_kernel(const graph::Graph& graph,
                                      std::span<const Formula* const> formulas,
                                      c10::function_ref<bool(graph::ValueId)> is_needed) {
  if (formulas.size() == 1 && !formulas[0]->wins_alone) return std::nullopt;
  return KernelPlanner(graph, formulas, is_needed).run();
}

}  // namespace headrace::compile
