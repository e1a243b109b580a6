// Ranks that each run the same program: processes, or the threads of `spawn`.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "headrace/base/error.h"

namespace headrace {

/// Another rank has failed, died or fallen silent.
class RankError : public Error {
 public:
  RankError(int rank, const std::string& message) : Error(message), rank_(rank) {}

  /// Its number in the world.
  [[nodiscard]] int rank() const { return rank_; }

 private:
  int rank_;
};

namespace comm {
class Communicator;
}

/// A handle, cheap to copy. c10d.h and mpi.h make one from a backend or a communicator.
class Group {
 public:
  explicit Group(std::shared_ptr<comm::Communicator> communicator)
      : communicator_(std::move(communicator)) {}

  /// The ranks of `spawn` on one of its threads, and else those that the launcher started. Nothing
  /// if there is no launcher. Throws `Error` for a launcher that this process cannot join.
  static std::optional<Group> world();

  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;

  /// These ranks, this one among them, numbered in that order. It needs no communication.
  [[nodiscard]] Group subgroup(const std::vector<int>& ranks) const;

  /// The first rank's tensor, on each rank. All call it, at the same point of their programs.
  [[nodiscard]] at::Tensor broadcast(const at::Tensor& tensor) const;

  /// Internal.
  [[nodiscard]] const std::shared_ptr<comm::Communicator>& communicator() const {
    return communicator_;
  }

 private:
  std::shared_ptr<comm::Communicator> communicator_;
};

/// Runs `main(rank)` on that many threads, each with all of them as its world, and waits for them.
/// If one throws or returns, those that wait for it throw. Throws the first error of a rank's own.
void spawn(int ranks, const std::function<void(int)>& main);

}  // namespace headrace
