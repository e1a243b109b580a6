#include "headrace/plan/plan.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <ostream>

#include "headrace/base/error.h"
#include "headrace/base/text.h"
#include "headrace/schedule/trace.h"

namespace headrace {
namespace {

std::string percent(double share) { return concat(std::lround(100 * share), '%'); }

std::string abridged(const std::vector<std::string>& names) {
  if (names.size() <= 2) return names.empty() ? "none" : join(names);
  return concat(names.front(), " ... ", names.back(), " (", names.size(), ')');
}

// With no width if all stages are on the CPU.
int device_width(const Plan& plan) {
  if (std::ranges::all_of(plan.stages, &c10::Device::is_cpu, &StagePlan::device)) return 0;
  size_t longest = std::string_view("device").size();
  for (const StagePlan& stage : plan.stages) longest = std::max(longest, stage.device.str().size());
  return static_cast<int>(longest) + 2;
}

std::string module_with(const std::string& parameter) {
  return parameter.substr(0, parameter.rfind('.'));
}

void write_stages(std::ostream& out, const Plan& plan) {
  const auto cell = [width = device_width(plan)](const std::string& text) {
    return width > 0 ? concat(std::setw(width), text) : "";
  };
  out << "stage  rank" << cell("device") << "  work  parameters\n";
  for (size_t i = 0; i < plan.stages.size(); ++i) {
    const StagePlan& stage = plan.stages[i];
    out << concat(std::setw(5), i, std::setw(6), stage.rank, cell(stage.device.str()), std::setw(6),
                  percent(stage.share), "  ", abridged(stage.parameters),
                  stage.memory_budget < 1 ? ", memory budget " + percent(stage.memory_budget) : "",
                  '\n');
  }
}

void write_choice(std::ostream& out, const Plan& plan, const LayoutChoice& choice) {
  out << "\nrank     weights   gradients   optimizer activations        peak\n";
  for (size_t rank = 0; rank < plan.memory.size(); ++rank) {
    const MemoryUse& use = plan.memory[rank];
    out << concat(std::setw(4), rank);
    for (const int64_t bytes :
         {use.weights, use.gradients, use.optimizer, use.activations, use.total()})
      out << concat(std::setw(12), in_bytes(bytes));
    out << '\n';
  }
  if (choice.memory_limit > 0)
    out << "The limit is " << in_bytes(choice.memory_limit) << " a rank.\n";
  out << concat("\nA step takes ", std::setprecision(3), plan.seconds, " s without the optimizer: ",
                std::llround(static_cast<double>(choice.batch) / plan.seconds),
                choice.has_tokens ? " tokens" : " rows", " a second.\n");
  if (!choice.alternatives.empty())
    out << "\nNext best:\n  " << join(choice.alternatives, "\n  ") << '\n';
  out << "\nTo run it, with the whole batch on every rank:\n  " << choice.code << '\n';
}

}  // namespace

void Plan::set_peaks(const std::vector<int64_t>& bytes) {
  size_t ranks = 1;
  size_t stride = 1;
  for (const auto& [name, size] : mesh) {
    ranks *= size;
    stride = name == "pp" ? 1 : stride * size;
  }
  peak_bytes.resize(bytes.empty() ? 0 : ranks);
  for (size_t rank = 0; rank < peak_bytes.size(); ++rank)
    peak_bytes[rank] = bytes[rank / stride % bytes.size()];
}

std::vector<std::string> Plan::labels_of_stages() const {
  std::vector<std::string> labels;
  for (const StagePlan& stage : stages) {
    std::string& label = labels.emplace_back("no parameters");
    if (stage.parameters.empty()) continue;
    label = module_with(stage.parameters.front());
    if (const std::string last = module_with(stage.parameters.back()); last != label)
      label += " ... " + last;
  }
  return labels;
}

void Plan::trace(const std::filesystem::path& path) const {
  if (memory.empty())
    fail("Plan.trace: nothing predicts eager stages. Call pipe.trace after a step.");
  schedule::TraceOptions options{.unit = schedule::TimeUnit::seconds,
                                 .stage_labels = labels_of_stages()};
  for (const auto& [kind, bytes] :
       {std::pair("weights", &MemoryUse::weights), std::pair("gradients", &MemoryUse::gradients),
        std::pair("optimizer", &MemoryUse::optimizer),
        std::pair("activations", &MemoryUse::activations)}) {
    std::vector<int64_t>& by_rank = options.memory.emplace_back(kind).bytes;
    for (const MemoryUse& use : memory) by_rank.push_back(use.*bytes);
  }
  schedule::write_trace(path, schedule, schedule::simulate(schedule, costs), options);
}

std::ostream& operator<<(std::ostream& out, const Plan& plan) {
  const Schedule& schedule = plan.schedule;
  if (plan.choice) {
    out << "On " << plan.choice->cluster << ':';
    for (const auto& [name, size] : plan.mesh) out << ' ' << name << '=' << size << ',';
    out << (plan.choice->fully_shard ? " fully sharded," : "")
        << (plan.choice->experts.empty() ? "" : " experts sharded,") << " with the schedule\n";
  }
  out << schedule.name() << ": " << counted(schedule.stages(), "stage") << " on "
      << counted(schedule.ranks(), "rank") << ", "
      << counted(schedule.microbatches(), "micro-batch") << ", estimated bubble "
      << percent(plan.bubble) << '\n';
  write_stages(out, plan);
  for (const std::string& barrier : plan.barriers) out << "barrier: " << barrier << '\n';
  if (plan.choice && !plan.memory.empty()) write_choice(out, plan, *plan.choice);
  return out;
}

}  // namespace headrace
