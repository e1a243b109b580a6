// Finds the rank that is to blame for a long wait, which need not be the one waited for.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "headrace/comm/group.h"
#include "headrace/comm/peers.h"

namespace headrace::comm {

/// A rank's answer to a roll call.
struct Status {
  static Status from_record(const std::string& record);
  [[nodiscard]] std::string record() const;

  bool is_busy = false;
  std::vector<int> awaited;
  Seconds silence{};  // since it last sent, began or ended a wait, or was busy
};

/// What one rank knows of another.
struct Standing {
  int name = 0;        // in errors
  uint64_t heard = 0;  // frames of any kind
  uint64_t answers = 0;
  Status status;
  std::optional<RankError> departure;  // what to throw at a rank that waits for it
  bool said_farewell = false;
};

/// The rounds of one wait.
class RollCall {
 public:
  static constexpr int kRoundsPerTimeout = 8;

  RollCall(int rank, int peer, Seconds timeout) : rank_(rank), peer_(peer), timeout_(timeout) {}

  /// Call before each round is sent. Gives a verdict only after a timeout's worth of them.
  std::optional<RankError> judge(const std::vector<Standing>& ranks);

 private:
  void take_attendance(const std::vector<Standing>& ranks);
  [[nodiscard]] std::vector<int> awaited_ranks(const std::vector<Standing>& ranks) const;
  [[nodiscard]] std::optional<RankError> find_absentee(const std::vector<Standing>& ranks,
                                                       const std::vector<int>& awaited) const;
  [[nodiscard]] std::optional<RankError> find_stall(const std::vector<Standing>& ranks,
                                                    const std::vector<int>& awaited) const;

  int rank_;
  int peer_;
  Seconds timeout_;
  int rounds_ = 0;
  std::vector<uint64_t> heard_;
  std::vector<uint64_t> answers_;
  std::vector<int> missed_;     // rounds in a row
  std::vector<bool> is_fresh_;  // whether it answered the last one
};

}  // namespace headrace::comm
