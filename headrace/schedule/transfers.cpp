#include "headrace/schedule/transfers.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <string>
#include <tuple>
#include <unordered_map>
#include <utility>

#include "headrace/base/error.h"
#include "headrace/schedule/walk.h"

namespace headrace::schedule {
namespace {

using RouteLists = std::vector<std::vector<Route>>;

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
  fail<ArgumentError>("Transfers: ", route_name(route), " does not join two stages of a schedule ",
                      "with ", counted(schedule.stages(), "stage"), " and ",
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

// Each rank runs its actions in order and, beside them, its transfers in order. A transfer happens
// once it is next at both ends and its origin has run. An action waits for the transfers to it.
class Rendezvous {
 public:
  Rendezvous(const Schedule& schedule, const RouteLists& order)
      : schedule_(schedule),
        order_(order),
        missing_(schedule.stages(), schedule.microbatches()),
        done_(schedule.stages(), schedule.microbatches()),
        acted_(order.size()),
        moved_(order.size()) {
    for (int rank = 0; rank < schedule.ranks(); ++rank) {
      for (const Route& route : order[rank]) {
        if (schedule.rank_of(route.to) == rank) ++missing_[target_of(route)];
      }
    }
  }

  void run() {
    woken_.resize(order_.size());
    std::iota(woken_.begin(), woken_.end(), 0);
    while (!woken_.empty()) {
      const int rank = woken_.back();
      woken_.pop_back();
      while (act(rank) || transfer(rank)) {
      }
    }
    for (int rank = 0; rank < schedule_.ranks(); ++rank) {
      if (moved_[rank] < order_[rank].size()) report_cycle(rank);
    }
  }

 private:
  [[nodiscard]] const Route& next_route(int rank) const { return order_[rank][moved_[rank]]; }

  [[nodiscard]] int peer_of(int rank) const {
    const Route& route = next_route(rank);
    return schedule_.rank_of(route.from) + schedule_.rank_of(route.to) - rank;
  }

  bool act(int rank) {
    const std::vector<Action>& row = schedule_.actions(rank);
    if (acted_[rank] == row.size() || missing_[row[acted_[rank]]] > 0) return false;
    done_[row[acted_[rank]++]] = true;
    return true;
  }

  bool transfer(int rank) {
    if (moved_[rank] == order_[rank].size()) return false;
    const Route& route = next_route(rank);
    const int peer = peer_of(rank);
    if (next_route(peer) != route || !done_[origin_of(route)]) return false;
    --missing_[target_of(route)];
    ++moved_[rank];
    ++moved_[peer];
    woken_.push_back(peer);
    return true;
  }

  // A sender whose origin has not run is stuck behind its own next transfer, and so waits for
  // itself.
  [[noreturn]] void report_cycle(int rank) const {
    const auto lacks_origin = [&](int each) {
      const Route& route = next_route(each);
      return schedule_.rank_of(route.from) == each && !done_[origin_of(route)];
    };
    const auto awaited_by = [&](int each) { return lacks_origin(each) ? each : peer_of(each); };
    for (int step = 0; step < schedule_.ranks(); ++step) rank = awaited_by(rank);
    if (lacks_origin(rank)) {
      fail<ArgumentError>("Transfers: deadlock. Rank ", rank, " must first send ",
                          route_name(next_route(rank)), ", but its action ",
                          schedule_.actions(rank)[acted_[rank]], " waits for a later transfer.");
    }
    std::vector<std::string> waits;
    for (int each = rank; waits.empty() || each != rank; each = peer_of(each)) {
      waits.push_back(concat("rank ", each, " waits at ", route_name(next_route(each)),
                             " for rank ", peer_of(each)));
    }
    fail<ArgumentError>("Transfers: deadlock, since ", join(waits), ".");
  }

  const Schedule& schedule_;
  const RouteLists& order_;
  ActionTable<int> missing_;
  ActionTable<bool> done_;
  std::vector<size_t> acted_;
  std::vector<size_t> moved_;
  std::vector<int> woken_;
};

void check_pair(int rank, int peer, const std::vector<Route>& own,
                const std::vector<Route>& other) {
  const auto [left, right] = std::ranges::mismatch(own, other);
  if (left == own.end() && right == other.end()) return;
  fail<ArgumentError>(
      "Transfers: ranks ", rank, " and ", peer, " do not match. Transfer ", left - own.begin(),
      " between them is ", left == own.end() ? "missing" : route_name(*left), " on rank ", rank,
      " and ", right == other.end() ? "missing" : route_name(*right), " on rank ", peer, ".");
}

// With tags ignored, the n-th transfer at one end of a pair meets the n-th at the other.
void check_pairs(const Schedule& schedule, const RouteLists& order) {
  std::vector<std::unordered_map<int, std::vector<Route>>> by_peer(order.size());
  for (int rank = 0; rank < schedule.ranks(); ++rank) {
    for (const Route& route : order[rank]) {
      check_route(schedule, route);
      const int from = schedule.rank_of(route.from);
      const int to = schedule.rank_of(route.to);
      if ((from == rank) == (to == rank)) {
        fail<ArgumentError>("Transfers: rank ", rank, " lists ", route_name(route),
                            ", which goes from rank ", from, " to rank ", to, ".");
      }
      by_peer[rank][from + to - rank].push_back(route);
    }
  }
  for (int rank = 0; rank < schedule.ranks(); ++rank) {
    for (const auto& [peer, own] : by_peer[rank]) check_pair(rank, peer, own, by_peer[peer][rank]);
  }
}

}  // namespace

// All lists are parts of one order, in which a route comes after all that its origin needs. So the
// first route not yet carried out is next at both its ends, and its origin can run.
RouteLists order_transfers(const Schedule& schedule, const std::vector<Route>& routes) {
  for (const Route& route : routes) check_route(schedule, route);
  const ActionTable<Departure> departures = departures_of(schedule, routes);
  std::vector<Route> sorted = routes;
  std::ranges::sort(sorted, {}, [&](const Route& route) {
    return std::pair(departures[origin_of(route)], std::abs(route.to - route.from));
  });
  RouteLists order(schedule.ranks());
  for (const Route& route : sorted) {
    const int from = schedule.rank_of(route.from);
    const int to = schedule.rank_of(route.to);
    if (from == to) continue;
    order[from].push_back(route);
    order[to].push_back(route);
  }
  return order;
}

void verify_transfers(const Schedule& schedule, const RouteLists& order) {
  if (std::ssize(order) != schedule.ranks()) {
    fail<ArgumentError>("Transfers: got ", counted(order.size(), "list"), " for ",
                        counted(schedule.ranks(), "rank"), ".");
  }
  check_pairs(schedule, order);
  Rendezvous(schedule, order).run();
}

}  // namespace headrace::schedule
