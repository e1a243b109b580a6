#include "headrace/comm/roll_call.h"

#include <algorithm>
#include <utility>

#include "headrace/comm/record.h"

namespace headrace::comm {

Status Status::from_record(const std::string& record) {
  RecordReader reader(record);
  return {.is_busy = reader.get<bool>(),
          .awaited = reader.get_list<std::vector<int>>(),
          .silence = Seconds(reader.get<double>())};
}

std::string Status::record() const {
  return RecordWriter().put(is_busy).put_list(awaited).put(silence.count()).take();
}

std::optional<RankError> RollCall::judge(const std::vector<Standing>& ranks) {
  take_attendance(ranks);
  if (++rounds_ < kRoundsPerTimeout) return std::nullopt;
  const std::vector<int> awaited = awaited_ranks(ranks);
  if (auto verdict = find_absentee(ranks, awaited)) return verdict;
  return find_stall(ranks, awaited);
}

void RollCall::take_attendance(const std::vector<Standing>& ranks) {
  heard_.resize(ranks.size());
  answers_.resize(ranks.size());
  missed_.resize(ranks.size());
  is_fresh_.resize(ranks.size());
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    const bool is_own = rank == rank_;
    const bool is_silent = std::exchange(heard_[rank], ranks[rank].heard) == ranks[rank].heard;
    missed_[rank] = is_silent && !is_own && rounds_ > 0 ? missed_[rank] + 1 : 0;
    is_fresh_[rank] =
        std::exchange(answers_[rank], ranks[rank].answers) != ranks[rank].answers || is_own;
  }
}

// The peer, the ranks that it waits for, and so on.
std::vector<int> RollCall::awaited_ranks(const std::vector<Standing>& ranks) const {
  std::vector<int> found{peer_};
  std::vector<bool> is_found(ranks.size());
  is_found[peer_] = true;
  for (size_t next = 0; next < found.size(); ++next) {
    if (!is_fresh_[found[next]]) continue;
    for (const int rank : ranks[found[next]].status.awaited) {
      if (!is_found.at(rank)) found.push_back(rank);
      is_found[rank] = true;
    }
  }
  return found;
}

// A rank that nobody waits for and that was never heard may just take no part.
std::optional<RankError> RollCall::find_absentee(const std::vector<Standing>& ranks,
                                                 const std::vector<int>& awaited) const {
  std::vector<int> suspects = awaited;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    if (ranks[rank].heard > 0 && !ranks[rank].said_farewell) suspects.push_back(rank);
  }
  for (const int rank : suspects) {
    if (missed_[rank] < kRoundsPerTimeout - 1) continue;
    if (ranks[rank].departure) return ranks[rank].departure;
    return RankError(
        ranks[rank].name,
        concat("Rank ", ranks[rank].name, " has not answered rank ", ranks[rank_].name, " for ",
               timeout_.count(), " s: it is stopped, dead or cut off, or has ",
               "not joined the group. If it only needs longer, raise `timeout`."));
  }
  return std::nullopt;
}

std::optional<RankError> RollCall::find_stall(const std::vector<Standing>& ranks,
                                              const std::vector<int>& awaited) const {
  std::vector<std::string> waits;
  for (const int rank : awaited) {
    const auto& [is_busy, its_peers, silence] = ranks[rank].status;
    // Busy ranks that all wait for each other are in a cycle too.
    if (!is_fresh_[rank] || (is_busy && its_peers.empty()) || silence < timeout_) continue;
    const int name = ranks[rank].name;
    if (its_peers.empty()) {
      return RankError(name, concat("Rank ", name, " is alive, but has sent nothing for ",
                                    timeout_.count(), " s while rank ", ranks[rank_].name,
                                    " waits. It is stuck, or has not made the same call. If it ",
                                    "only needs longer, raise `timeout`."));
    }
    waits.push_back(concat("rank ", name, " waits for rank ", ranks[its_peers.front()].name));
  }
  if (waits.size() < awaited.size()) return std::nullopt;
  std::ranges::sort(waits);
  return RankError(ranks[peer_].name, concat("The ranks wait for each other: ", join(waits),
                                             ". Nothing has moved for ", timeout_.count(),
                                             " s, the `timeout`. Every rank must make the same ",
                                             "calls in the same order."));
}

}  // namespace headrace::comm
