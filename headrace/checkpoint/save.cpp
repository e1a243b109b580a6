// Rank 0 claims the folder, every rank writes its files, and rank 0 commits their joint index.
#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <chrono>
#include <exception>
#include <optional>
#include <thread>

#include "headrace/base/progress.h"
#include "headrace/checkpoint/checkpoint.h"
#include "headrace/checkpoint/export.h"
#include "headrace/checkpoint/fields.h"
#include "headrace/checkpoint/folder.h"
#include "headrace/dispatch/random.h"
#include "headrace/schedule/user_file.h"
#include "headrace/shard/shard.h"

namespace headrace::checkpoint {
namespace {

using TensorsByName = std::map<std::string, at::Tensor>;

// A name in one of a rank's two files.
struct StoredName {
  bool is_model = false;
  std::string name;
};

// A tensor, and where its whole goes: nowhere on a rank that only helps to gather it.
struct Saved {
  at::Tensor tensor;
  std::vector<StoredName> places;
};

// What one rank saves.
struct Share {
  TensorsByName model;
  TensorsByName training;
  std::map<std::string, Optimized> optimizer;
  std::vector<Saved> tensors;  // in an order that the shards agree on
};

StoredName add_tensor(Share& share, bool is_model, const std::string& name,
                      const at::Tensor& tensor) {
  StoredType::of(tensor, name);  // refuses before the folder is touched
  if (tensor.is_meta()) {
    refuse('"', name, "\" is on the meta device, so it has no values to save. Pass weights=, and ",
           "call prepare first.");
  }
  if (!(is_model ? share.model : share.training).emplace(name, tensor).second)
    refuse("two tensors are named \"", name, "\".");
  return {.is_model = is_model, .name = name};
}

void add_optimizer(Share& share, const OptimizerState& state, const EntryFinder& find) {
  const KeepTensor keep = [&](std::string name, const at::Tensor& tensor) {
    while (share.training.contains(name)) name += '_';
    share.tensors.push_back({tensor, {add_tensor(share, /*is_model=*/false, name, tensor)}});
    return name;
  };
  const KeepTensor gather_only = [&](std::string name, const at::Tensor& tensor) {
    share.tensors.push_back({.tensor = tensor});
    return name;
  };
  for (const OptimizerState::Group& group : state.groups) {
    const Json options = encode_fields(*group.options, "options", keep);
    for (const auto& [parameter, fields] : group.members) {
      const Entry* entry = find(parameter);
      if (entry == nullptr) {
        refuse("the optimizer has a parameter of shape ", parameter.sizes(), " that is not the ",
               "model's, so it has no name. Register it in the model, or optimize it separately.");
      }
      if (entry->is_gathered) encode_fields(*fields, "optimizer", gather_only);
      if (!entry->is_saved) continue;
      const std::string& name = entry->names.at(0);
      if (share.optimizer.contains(name))
        refuse("two optimizers hold \"", name, "\". Give each parameter to one.");
      share.optimizer[name] = {.kind = group.kind,
                               .options = options,
                               .state = encode_fields(*fields, "optimizer/" + name, keep)};
    }
  }
}

void list_share(Share& share, const Request& request, int rank) {
  for (const Entry& entry : request.entries) {
    if (entry.is_saved || entry.is_gathered) share.tensors.push_back({.tensor = entry.tensor});
    if (!entry.is_saved) continue;
    // A tied weight is written under each name, as load_state_dict wants it.
    for (const std::string& name : entry.names) {
      share.tensors.back().places.push_back(
          add_tensor(share, !name.starts_with(kLossPrefix), name, entry.tensor));
    }
  }
  const auto add_own = [&](const std::string& name, const at::Tensor& tensor) {
    share.tensors.push_back({tensor, {add_tensor(share, /*is_model=*/false, name, tensor)}});
  };
  add_own(generator_name(rank), dispatch::copy_of(dispatch::default_generator()).get_state());
  for (const auto& [name, bytes] : request.extras.get()) {
    const at::Tensor tensor = at::empty({std::ssize(bytes)}, c10::kByte);
    std::ranges::copy(bytes, tensor.mutable_data_ptr<uint8_t>());
    add_own(extra_name(rank, name), tensor);
  }
  if (request.optimizer.get) {
    add_optimizer(share, request.optimizer.get(), EntryFinder(request.entries));
  }
}

// One of a rank's files, until it is committed.
class PendingFile {
 public:
  PendingFile(const std::filesystem::path& folder, std::string file, const TensorsByName& tensors)
      : path_(folder / (file + kPending)), file_(std::move(file)), tensors_(tensors) {}

  void write(const std::string& name, const at::Tensor& whole) {
    if (!writer_) writer_.emplace(path_, tensors_);
    records_[name] = {.name = name,
                      .type = StoredType::of(whole, name),
                      .file = file_,
                      .checksum = writer_->write(name, whole)};
  }

  Records finish() {
    if (writer_) writer_->sync();
    return std::move(records_);
  }

  void remove() const {
    std::error_code ignored;
    std::filesystem::remove(path_, ignored);
  }

 private:
  std::filesystem::path path_;
  std::string file_;
  const TensorsByName& tensors_;
  std::optional<SafetensorsWriter> writer_;
  Records records_;
};

void check_shared(const std::filesystem::path& folder, int rank) {
  if (exists_by_now((folder / training_file("", rank)).parent_path())) return;
  refuse("rank ", rank, " does not see the folder that rank 0 made at ", folder,
         ". Save on a file system that all ranks share.");
}

at::Tensor whole_of(const at::Tensor& tensor) {
  release_memory_of_whole(tensor);
  return is_sharded(tensor) ? full_tensor(tensor) : tensor;
}

// It gathers one tensor at a time. A rank that cannot write still helps with the rest, so that it
// leaves no other in a collective.
//
// Returns the index of these files alone. Once a rank has said it, only rank 0 knows whether they
// are committed, so only a failure in here lets the rank remove them.
std::string write_share(const Share& share, const std::filesystem::path& folder,
                        const std::string& save_id, int rank) {
  const c10::NoGradGuard no_grad;
  PendingFile model(folder, model_file(save_id, rank), share.model);
  PendingFile training(folder, training_file(save_id, rank), share.training);
  std::exception_ptr error;
  const auto attempt = [&](c10::function_ref<void()> work) {
    try {
      if (!error) work();
    } catch (...) {
      error = std::current_exception();
    }
  };
  attempt([&] { check_shared(folder, rank); });
  try {
    for (const Saved& saved : share.tensors) {
      Progress::note(
          concat(&saved - share.tensors.data(), " of ", share.tensors.size(), " tensors"));
      const at::Tensor whole = whole_of(saved.tensor);
      for (const StoredName& place : saved.places)
        attempt([&] { (place.is_model ? model : training).write(place.name, whole); });
    }
    if (error) std::rethrow_exception(error);
    return Index{
        .model = model.finish(), .training = training.finish(), .optimizer = share.optimizer}
        .text();
  } catch (...) {
    model.remove();
    training.remove();
    throw;
  }
}

Index joint_index(const Request& request, int64_t steps, const std::vector<std::string>& parts) {
  Index index{.steps = steps, .ranks = std::ssize(parts)};
  for (const std::string& text : parts) {
    Index part = Index::parse(text, request.folder / kIndexName);
    index.model.merge(part.model);
    index.training.merge(part.training);
    index.optimizer.merge(part.optimizer);
    for (const Records* left : {&part.model, &part.training}) {
      if (!left->empty()) refuse("two ranks save \"", left->begin()->first, "\".");
    }
  }
  for (const Entry& entry : request.entries) {
    for (const std::string& name : entry.names) {
      const Records& records = name.starts_with(kLossPrefix) ? index.training : index.model;
      if (!records.contains(name)) refuse("no rank saves \"", name, "\".");
    }
  }
  return index;
}

// A rank that trains nothing needs no optimizer.
void check_optimizers(const Request& request, const Team& team) {
  const bool trains = std::ranges::any_of(request.entries, [](const Entry& entry) {
    return entry.is_held && entry.tensor.requires_grad() &&
           !entry.names[0].starts_with(kLossPrefix);
  });
  const std::string_view lack = trains ? "lacks" : "";
  const auto said = team.sync(std::string(request.optimizer.get ? "has" : lack));
  const auto with = std::ranges::find(said, "has");
  const auto without = std::ranges::find(said, "lacks");
  if (with == said.end() || without == said.end()) return;
  refuse("rank ", with - said.begin(), " passes an optimizer and rank ", without - said.begin(),
         " none, so a part of its state would be lost. Pass it on all ranks.");
}

// What a save has settled before it writes.
struct Begun {
  Share share;
  std::unique_ptr<FolderLock> claim;  // the first rank's
  std::string id;
};

Begun begin_save(const Request& request, const Team& team) {
  Begun begun;
  list_share(begun.share, request, team.rank);
  check_optimizers(request, team);
  if (team.rank == 0) begun.claim = std::make_unique<FolderLock>(request.folder);
  begun.id = team.sync(begun.claim ? new_save_id() : "").at(0);
  return begun;
}

void add_hub_files(const Request& request, const Index& index) {
  if (request.hub_files.empty()) return;
  std::map<std::string, std::string> files;
  int64_t bytes = 0;
  for (const auto& [name, record] : index.model) {
    files[name] = record.file;
    bytes += c10::multiply_integers(record.type.sizes()) *
             static_cast<int64_t>(c10::elementSize(record.type.scalar_type().value()));
  }
  for (const auto& [name, text] : request.hub_files)
    schedule::write_user_file(request.caller, request.folder / name, text);
  schedule::write_user_file(request.caller, request.folder / kHubIndex, hub_index(files, bytes));
}

void commit_save(const Request& request, int64_t steps, const std::vector<std::string>& parts,
                 std::unique_ptr<FolderLock> claim) {
  const Stored written(request.folder, joint_index(request, steps, parts));
  written.check_headers();  // a rank may have written to a disk of its own
  claim->commit(written.index.text());
  add_hub_files(request, written.index);
}

Share copied_to_host(const Share& share) {
  const c10::NoGradGuard no_grad;
  Share copy{.optimizer = share.optimizer};
  for (const auto& [tensor, places] : share.tensors) {
    const at::Tensor whole = whole_of(tensor);
    if (places.empty()) continue;
    const at::Tensor own = at::empty(whole.sizes(), whole.options().device(c10::kCPU)).copy_(whole);
    copy.tensors.push_back({own, places});
    for (const StoredName& place : places)
      (place.is_model ? copy.model : copy.training)[place.name] = own;
  }
  return copy;
}

// How a rank tells the first that its files are on the disk: by their index, or by "!" and an
// error, in a file that is named like a pending one and so goes with those. A null ends it.
class Receipts {
 public:
  Receipts(std::filesystem::path folder, std::string id)
      : folder_(std::move(folder)), id_(std::move(id)) {}

  void give(int rank, const std::string& text) const {
    const File file = File::create(path_of(rank));
    file.write(0, text + '\0');
    file.sync();
  }

  [[nodiscard]] std::string await(int rank, double timeout, const std::stop_token& stop) const {
    const auto end = std::chrono::steady_clock::now() + std::chrono::duration<double>(timeout);
    while (std::chrono::steady_clock::now() < end && !stop.stop_requested()) {
      if (exists_by_now(path_of(rank))) {
        const File file = File::open(path_of(rank));
        std::string text = file.read(0, file.size());
        if (text.ends_with('\0')) {
          text.pop_back();
          if (text.starts_with('!')) refuse("rank ", rank, " failed: ", text.substr(1));
          return text;
        }
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    refuse("rank ", rank, " has not finished writing to ", folder_, ", which stays as it was. ",
           "Save on a file system that all ranks share, or raise timeout.");
  }

 private:
  [[nodiscard]] std::filesystem::path path_of(int rank) const {
    return folder_ / (training_file(id_, rank) + kPending);
  }

  std::filesystem::path folder_;
  std::string id_;
};

}  // namespace

void save(const Request& request, int64_t steps, const Team& team) {
  const Progress progress(team.rank == 0 ? "saving" : "");
  on_behalf_of(request.caller, [&] {
    Begun begun = begin_save(request, team);
    const std::vector<std::string> parts =
        team.sync(write_share(begun.share, request.folder, begun.id, team.rank));
    if (begun.claim) commit_save(request, steps, parts, std::move(begun.claim));
    team.sync("");
  });
}

BackgroundSave::BackgroundSave(const Request& request, int64_t steps, const Team& team,
                               double timeout) {
  Begun begun = on_behalf_of(request.caller, [&] { return begin_save(request, team); });
  begun.share = copied_to_host(begun.share);
  on_behalf_of(request.caller, [&] { check_shared(request.folder, team.rank); });
  const Receipts receipts(request.folder, team.sync(new_save_id()).at(0));
  // The thread keeps nothing of the caller's.
  Request own{.caller = request.caller, .folder = request.folder, .hub_files = request.hub_files};
  for (const Entry& entry : request.entries) own.entries.push_back({.names = entry.names});
  const auto finish = [own, receipts, steps, timeout, rank = team.rank, ranks = team.size,
                       stop = stop_.get_token()](Begun work) {
    on_behalf_of(own.caller, [&] {
      std::vector<std::string> parts;
      try {
        parts.push_back(write_share(std::exchange(work.share, {}), own.folder, work.id, rank));
      } catch (const std::exception& error) {
        receipts.give(rank, concat('!', error.what()));
        throw;
      }
      if (rank > 0) {
        receipts.give(rank, parts[0]);
        return;
      }
      for (int other = 1; other < ranks; ++other)
        parts.push_back(receipts.await(other, timeout, stop));
      commit_save(own, steps, parts, std::move(work.claim));
    });
  };
  done_ = std::async(std::launch::async, finish, std::move(begun));
}

}  // namespace headrace::checkpoint
