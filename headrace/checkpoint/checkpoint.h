// Saves and loads a checkpoint, on every rank of a team at once.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <future>
#include <map>
#include <stop_token>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "headrace/checkpoint/optimizer.h"

namespace headrace::checkpoint {

// Who saves and loads what, so that a checkpoint knows nothing of stages or transports.

/// One tensor of the model. Every rank lists them all, with the same names, shapes and dtypes.
struct Entry {
  std::vector<std::string> names;  // a tied weight has several
  at::Tensor tensor;               // may be on the meta device unless it is held
  bool is_held = true;             // this rank loads it and its optimizer state
  bool is_saved = true;            // this rank saves them, and no other does
  /// This rank holds pieces of them, and gathers those with the one that saves them.
  bool is_gathered = false;
};

/// The ranks that save or load together, in a folder that they all see. A rank that throws need do
/// nothing more: the others' next `sync` throws too.
struct Team {
  int rank = 0;
  int size = 1;
  /// Waits for every rank, and returns what each has said.
  std::function<std::vector<std::string>(const std::string& said)> sync =
      [](const std::string& said) { return std::vector{said}; };
};

/// What belongs to no tensor of the model, such as a scheduler's state. Each rank saves its own. It
/// gets that back, or among another number of ranks what all of them saved alike.
struct Extras {
  using Bytes = std::map<std::string, std::string>;  // by name

  std::function<Bytes()> get = [] { return Bytes(); };
  /// Those to load. The next two get the ones that the checkpoint has.
  std::vector<std::string> names;
  /// Throws if `set` would.
  std::function<void(const Bytes&)> check = [](const Bytes&) {};
  std::function<void(const Bytes&)> set = [](const Bytes&) {};
};

struct Request {
  std::string caller;  // for errors
  std::filesystem::path folder;
  std::vector<Entry> entries;
  Optimizer optimizer;  // this rank's own, if it has one
  Extras extras;
  /// The texts of files by their names. If there are any, a save adds them and Hugging Face's
  /// index.
  std::map<std::string, std::string> hub_files;
};

/// Adds rank 0's `steps` and each rank's default generator. However it ends, the folder holds
/// either what it held before or the whole new checkpoint. Nothing fails after the last `sync`.
void save(const Request& request, int64_t steps, const Team& team = {});

/// The same, but it copies the tensors to the host, and writes them on a thread of its own. The
/// ranks meet there only through files, and the first waits up to `timeout` seconds for the
/// others'.
class BackgroundSave {
 public:
  BackgroundSave(const Request& request, int64_t steps, const Team& team, double timeout);

  /// Throws what has failed on this rank. The first rank hears of all failures.
  void wait() { done_.get(); }
  /// Does not wait for the other ranks any more, since one of them has been lost.
  void abandon() { stop_.request_stop(); }

 private:
  std::stop_source stop_;
  std::future<void> done_;
};

/// Restores the held entries in place, the optimizer and the default generator, and returns the
/// steps. No rank changes anything until all have checked all that they will read. Nothing fails
/// after the last `sync`.
int64_t load(const Request& request, const Team& team = {});

// Makes a model's entries, finds them, and gives them values.

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

/// Begins the names of a loss function's own tensors, which are kept apart from the model's.
inline constexpr std::string_view kLossPrefix = "loss_fn/";

/// One entry for each tensor, with all its names.
std::vector<Entry> entries_of(const NamedTensors& tensors, const NamedTensors& more = {});

/// The entries must outlive it.
class EntryFinder {
 public:
  explicit EntryFinder(const std::vector<Entry>& entries);

  /// Null for a tensor that is not among them.
  const Entry* operator()(const at::Tensor& tensor) const;

 private:
  std::unordered_map<const void*, const Entry*> entries_;
};

/// Copies in place, unseen by autograd. `to` may be expanded, or made in inference mode.
void overwrite(at::Tensor to, at::Tensor from);

/// For each sharded tensor of which a whole copy comes and goes. Otherwise glibc's heap can grow by
/// each such copy, since it does not use a free block again for an aligned one of the same size.
void release_memory_of_whole(const at::Tensor& tensor);

/// `"a", "b", "c" and 4 more`.
std::string some_of(const std::vector<std::string>& names);

}  // namespace headrace::checkpoint
