#include "headrace/schedule/program.h"

#include <algorithm>
#include <array>
#include <map>
#include <ostream>
#include <ranges>
#include <set>
#include <tuple>
#include <utility>

#include "headrace/base/error.h"
#include "headrace/schedule/walk.h"

namespace headrace::schedule {
namespace {

using Kind = Instruction::Kind;

// Receives that are issued before their turn, so that they arrive while the rank computes.
constexpr int kEarlyReceives = 2;

Pass pass_along(const Route& route) {
  return route.from < route.to ? Pass::forward : Pass::input_gradient;
}

Action origin_of(const Route& route) { return {route.from, pass_along(route), route.microbatch}; }
Action target_of(const Route& route) { return {route.to, pass_along(route), route.microbatch}; }

std::string route_name(const Route& route) {
  return concat(origin_of(route), "->", target_of(route));
}

void check_route(const Schedule& schedule, const Route& route) {
  const auto is_below = [](int value, int end) { return value >= 0 && value < end; };
  if (is_below(route.from, schedule.stages()) && is_below(route.to, schedule.stages()) &&
      is_below(route.microbatch, schedule.microbatches()) && route.from != route.to) {
    return;
  }
  fail<ArgumentError>("Step program: ", route_name(route),
                      " does not join two stages of a schedule ", "with ",
                      counted(schedule.stages(), "stage"), " and ",
                      counted(schedule.microbatches(), "micro-batch"), ".");
}

// When an action's messages leave, and then its place in a topological order.
using Departure = std::pair<int64_t, int64_t>;

// Each pass takes one unit, or none if no route shows that its micro-batch goes that way.
ActionTable<Departure> departures_of(const Schedule& schedule, const std::vector<Route>& routes) {
  std::vector<std::array<int, 2>> costs(schedule.microbatches());
  for (const Route& route : routes) costs[route.microbatch][route.from < route.to ? 0 : 1] = 1;
  ActionTable<Departure> departures(schedule.stages(), schedule.microbatches());
  std::vector<int64_t> clocks(schedule.ranks());
  int64_t visited = 0;
  const auto visit = [&](int rank, const Action& action) {
    const int cost = costs[action.microbatch][action.pass == Pass::forward ? 0 : 1];
    if (const auto sender = sender_of(action, schedule.stages())) {
      clocks[rank] = std::max(clocks[rank], departures[*sender].first);
    }
    clocks[rank] += cost;
    departures[action] = {clocks[rank], visited++};
    if (action.pass == Pass::backward) clocks[rank] += cost;
  };
  walk(schedule.rows(), schedule.placement(), schedule.microbatches(), visit);
  return departures;
}

// All ranks' lists are parts of one order, in which a route comes after all that its origin needs.
// So the first route that has not been carried out is next at both its ends, and its origin has
// run.
std::vector<std::vector<Route>> order_routes(const Schedule& schedule, std::vector<Route> routes) {
  for (const Route& route : routes) check_route(schedule, route);
  const ActionTable<Departure> departures = departures_of(schedule, routes);
  std::ranges::sort(routes, {}, [&](const Route& route) {
    return std::pair(departures[origin_of(route)], std::abs(route.to - route.from));
  });
  std::vector<std::vector<Route>> by_rank(schedule.ranks());
  for (const Route& route : routes) {
    const int from = schedule.rank_of(route.from);
    const int to = schedule.rank_of(route.to);
    if (from == to) continue;
    by_rank[from].push_back(route);
    by_rank[to].push_back(route);
  }
  return by_rank;
}

// Merges a rank's actions with its routes, and keeps the order of each.
class Assembler {
 public:
  Assembler(const Schedule& schedule, int rank, const std::vector<Route>& routes,
            const ActionTable<std::vector<Collective>>& collectives)
      : schedule_(schedule), rank_(rank), routes_(routes), collectives_(collectives) {
    for (size_t i = 0; i < routes.size(); ++i)
      places_.emplace(key_of(is_sent(i) ? origin_of(routes[i]) : target_of(routes[i])), i);
  }

  void run(const Action& action, bool ends_backward) {
    const auto [first, last] = places_.equal_range(key_of(action));
    for (const auto& [key, place] : std::ranges::subrange(first, last)) {
      if (is_sent(place)) continue;
      issue_through(place);
      add(Kind::wait, place);
    }
    while (issued_ < routes_.size() && !is_sent(issued_) && unawaited_ < kEarlyReceives)
      issue_through(issued_);
    program.push_back({.action = action, .ends_backward = ends_backward});
    for (const Collective& collective : collectives_[action])
      program.push_back({.kind = Kind::collective, .collective = collective});
    for (const auto& [key, place] : std::ranges::subrange(first, last)) issue_through(place);
  }

  Program program;

 private:
  using Key = std::tuple<int, Pass, int>;

  static Key key_of(const Action& action) { return {action.stage, action.pass, action.microbatch}; }
  [[nodiscard]] bool is_sent(size_t place) const {
    return schedule_.rank_of(routes_[place].from) == rank_;
  }

  void issue_through(size_t place) {
    for (; issued_ <= place; ++issued_) add(is_sent(issued_) ? Kind::send : Kind::recv, issued_);
  }

  void add(Kind kind, size_t place) {
    const Route& route = routes_[place];
    unawaited_ += static_cast<int>(kind == Kind::recv) - static_cast<int>(kind == Kind::wait);
    program.push_back({.kind = kind,
                       .route = route,
                       .peer = schedule_.rank_of(is_sent(place) ? route.to : route.from)});
  }

  const Schedule& schedule_;
  int rank_;
  const std::vector<Route>& routes_;
  const ActionTable<std::vector<Collective>>& collectives_;
  std::multimap<Key, size_t> places_;  // of the routes that each action sends or waits for
  size_t issued_ = 0;
  int unawaited_ = 0;
};

// Throws unless each send follows its origin, and each run the waits for all that it receives.
void check_order(const Program& program, int rank) {
  using Key = std::tuple<int, Pass, int>;
  const auto key_of = [](const Action& each) {
    return Key(each.stage, each.pass, each.microbatch);
  };
  std::set<Key> ran;
  std::set<std::tuple<int, int, int>> unawaited;
  for (const Instruction& each : program) {
    const std::tuple route(each.route.from, each.route.to, each.route.microbatch);
    if (each.kind == Kind::run) ran.insert(key_of(each.action));
    if (each.kind == Kind::recv) unawaited.insert(route);
    if ((each.kind == Kind::send && !ran.contains(key_of(origin_of(each.route)))) ||
        (each.kind == Kind::wait &&
         (unawaited.erase(route) == 0 || ran.contains(key_of(target_of(each.route))))))
      fail<ArgumentError>("Step program: on rank ", rank, ", \"", each, "\" is out of order.");
  }
  if (!unawaited.empty())
    fail<ArgumentError>("Step program: rank ", rank, " never waits for one of its receives.");
}

// Runs the programs with every send, receive and collective as a rendezvous.
class Rendezvous {
 public:
  Rendezvous(const std::vector<std::vector<Program>>& programs, int shards)
      : programs_(programs),
        ranks_(static_cast<int>(programs.at(0).size())),
        shards_(shards),
        next_(programs.size() * ranks_) {}

  void run() {
    for (int each = 0; each < std::ssize(next_); ++each) woken_.push_back(each);
    while (!woken_.empty()) {
      const int each = woken_.back();
      woken_.pop_back();
      while (advance(each)) {
      }
    }
    for (int each = 0; each < std::ssize(next_); ++each) {
      if (next_of(each) != nullptr) report(each);
    }
  }

 private:
  [[nodiscard]] const Instruction* next_of(int each) const {
    const Program& program = programs_[each / ranks_].at(each % ranks_);
    return next_[each] < program.size() ? &program[next_[each]] : nullptr;
  }

  // All that take part in its collective.
  [[nodiscard]] std::vector<int> group_of(int each) const {
    const bool is_sharded = next_of(each)->collective.axis == Collective::Axis::shards;
    const int stride = is_sharded ? ranks_ : ranks_ * shards_;
    const int size = is_sharded ? shards_ : static_cast<int>(programs_.size()) / shards_;
    std::vector<int> group(size);
    for (int i = 0; i < size; ++i) group[i] = each + ((i - (each / stride % size)) * stride);
    return group;
  }

  // The rank that holds it up, or itself.
  [[nodiscard]] int peer_of(int each) const {
    const Instruction& own = *next_of(each);
    if (own.kind != Kind::collective) return each - (each % ranks_) + own.peer;
    for (const int other : group_of(each)) {
      if (next_of(other) == nullptr || *next_of(other) != own) return other;
    }
    return each;
  }

  bool advance(int each) {
    const Instruction* own = next_of(each);
    if (own == nullptr) return false;
    if (own->kind == Kind::collective) return meet(each);
    if (own->kind == Kind::send || own->kind == Kind::recv) {
      const int peer = peer_of(each);
      const Instruction* other = next_of(peer);
      if (other == nullptr || other->kind != (own->kind == Kind::send ? Kind::recv : Kind::send) ||
          peer_of(peer) != each || other->route != own->route)
        return false;
      ++next_[peer];
      woken_.push_back(peer);
    }
    ++next_[each];
    return true;
  }

  bool meet(int each) {
    if (peer_of(each) != each) return false;
    for (const int other : group_of(each)) {
      ++next_[other];
      woken_.push_back(other);
    }
    return true;
  }

  [[noreturn]] void report(int each) const {
    std::vector<int> chain;
    for (; next_of(each) != nullptr && std::ranges::count(chain, each) == 0; each = peer_of(each))
      chain.push_back(each);
    std::vector<std::string> waits;
    for (auto rank = next_of(each) != nullptr ? std::ranges::find(chain, each) : chain.end() - 1;
         rank != chain.end(); ++rank)
      waits.push_back(concat("rank ", *rank, " is at \"", *next_of(*rank), '"'));
    if (next_of(each) == nullptr) waits.push_back(concat("rank ", each, " has ended"));
    fail<ArgumentError>("Step program: deadlock, since ", join(waits), ".");
  }

  const std::vector<std::vector<Program>>& programs_;
  int ranks_;
  int shards_;
  std::vector<size_t> next_;  // by replica, shard and rank
  std::vector<int> woken_;
};

}  // namespace

std::ostream& operator<<(std::ostream& out, const Instruction& instruction) {
  const std::string route = route_name(instruction.route);
  if (instruction.kind == Kind::run) return out << "Run " << instruction.action;
  if (instruction.kind == Kind::collective) {
    constexpr std::array kNames{"AllGather", "ReduceScatter", "AllReduce", "AllToAll"};
    const Collective& collective = instruction.collective;
    out << kNames.at(static_cast<size_t>(collective.kind));
    if (collective.bucket >= 0) out << " bucket " << collective.bucket;
    return out << (collective.axis == Collective::Axis::shards ? " over shards" : " over replicas");
  }
  if (instruction.kind == Kind::wait) return out << "Wait " << route;
  if (instruction.kind == Kind::send)
    return out << "Send " << route << " to rank " << instruction.peer;
  return out << "Recv " << route << " from rank " << instruction.peer;
}

std::vector<Action> runs_of(const Schedule& schedule, int rank, const Step& step) {
  std::vector<Action> runs;
  for (const Action& action : schedule.actions(rank)) {
    if (action.microbatch >= step.microbatches ||
        !(action.pass == Pass::forward ? step.has_forward : step.has_backward))
      continue;
    const bool is_whole = action.pass == Pass::backward;
    runs.push_back(is_whole ? with_pass(action, Pass::input_gradient) : action);
    if (is_whole) runs.push_back(with_pass(action, Pass::weight_gradient));
  }
  return runs;
}

std::vector<Program> assemble(const Schedule& schedule, const Step& step) {
  const std::vector<std::vector<Route>> routes = order_routes(schedule, step.routes);
  ActionTable<std::vector<Collective>> collectives(schedule.stages(), schedule.microbatches());
  for (const Collective& each : step.collectives) collectives[each.action].push_back(each);
  ActionTable<bool> ends_backward(schedule.stages(), schedule.microbatches());
  std::vector<Program> programs;
  for (int rank = 0; rank < schedule.ranks(); ++rank) {
    for (const Action& action : schedule.actions(rank)) {
      if (action.pass == Pass::backward)
        ends_backward[with_pass(action, Pass::weight_gradient)] = true;
    }
    Assembler assembler(schedule, rank, routes[rank], collectives);
    for (const Action& action : runs_of(schedule, rank, step))
      assembler.run(action, ends_backward[action]);
    programs.push_back(std::move(assembler.program));
  }
  return programs;
}

Step joint_step(std::span<const Step> steps) {
  Step joint{.has_forward = steps[0].has_forward, .has_backward = steps[0].has_backward};
  std::set<Route> routes;
  for (const Step& step : steps) {
    joint.microbatches = std::max(joint.microbatches, step.microbatches);
    routes.insert(step.routes.begin(), step.routes.end());
  }
  joint.routes.assign(routes.begin(), routes.end());
  return joint;
}

void narrow_programs(std::vector<Program>& programs, const Step& own) {
  const std::set<Route> routes(own.routes.begin(), own.routes.end());
  for (Program& program : programs) {
    std::erase_if(program, [&](const Instruction& each) {
      return each.kind == Kind::run ? each.action.microbatch >= own.microbatches
                                    : each.kind != Kind::collective && !routes.contains(each.route);
    });
  }
}

void verify_programs(const std::vector<std::vector<Program>>& programs, int shards) {
  int rank = 0;
  for (const std::vector<Program>& replica : programs) {
    for (const Program& program : replica) check_order(program, rank++);
  }
  Rendezvous(programs, shards).run();
}

}  // namespace headrace::schedule
