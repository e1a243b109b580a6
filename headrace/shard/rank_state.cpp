#include "headrace/shard/rank_state.h"

#include "headrace/comm/spawn.h"
#include "headrace/dispatch/sharded.h"
#include "headrace/layout/rule.h"
#include "headrace/shard/shard.h"

namespace headrace {
namespace shard {
namespace {

std::atomic<int64_t> registrations;

const std::shared_ptr<RankState>& process_state() {
  static const auto state = std::make_shared<RankState>();
  return state;
}

void check_rule_fits(const std::string& op, const std::string& rule) {
  const size_t dot = op.find('.');
  const c10::OperatorName name(op.substr(0, dot),
                               dot == std::string::npos ? "" : op.substr(dot + 1));
  const std::optional<dispatch::Operator> found = c10::Dispatcher::singleton().findSchema(name);
  if (!found) {
    fail<ArgumentError>("there is no operator \"", op, R"(". Write "namespace::name" or )",
                        R"("namespace::name.overload", once it is defined.)");
  }
  if (!dispatch::has_own_kernel(*found)) {
    fail<ArgumentError>(op, " only calls other operators. Register rules for those.");
  }
  layout::check_rule(rule);
}

}  // namespace

const std::shared_ptr<RankState>& RankState::current() {
  if (!comm::spawned_group()) return process_state();
  thread_local const auto state = std::make_shared<RankState>();
  return state;
}

std::optional<UserRule> RankState::rule_for(const std::string& op) {
  for (RankState* state : {this, process_state().get()}) {
    const std::scoped_lock lock(state->mutex);
    if (const auto found = state->rules.find(op); found != state->rules.end()) return found->second;
  }
  return std::nullopt;
}

int64_t rules_version() { return registrations; }

}  // namespace shard

void register_rule(const std::string& op, const std::string& rule, const std::string& whole) {
  try {
    shard::check_rule_fits(op, rule);
  } catch (const ArgumentError& error) {
    fail<ArgumentError>("register_rule: ", error.what());
  }
  dispatch::intercept_sharded_tensors();
  shard::RankState& state = *shard::RankState::current();
  const std::scoped_lock lock(state.mutex);
  state.rules[op] = {.text = rule, .whole = whole};
  ++shard::registrations;
}

}  // namespace headrace
