// Rank 0 claims the folder, every rank writes its files, and rank 0 commits their joint index.
#include <c10/core/GradMode.h>

#include <exception>
#include <optional>

#include "headrace/checkpoint/checkpoint.h"
#include "headrace/checkpoint/fields.h"
#include "headrace/checkpoint/folder.h"
#include "headrace/dispatch/random.h"
#include "headrace/shard/shard.h"

namespace headrace::checkpoint {
namespace {

using TensorsByName = std::map<std::string, at::Tensor>;

// A name in one of a rank's two files.
struct Place {
  bool is_model = false;
  std::string name;
};

// A tensor, and where its whole goes: nowhere on a rank that only helps to gather it.
struct Saved {
  at::Tensor tensor;
  std::vector<Place> places;
};

// What one rank saves.
struct Share {
  TensorsByName model;
  TensorsByName training;
  std::map<std::string, Optimized> optimizer;
  std::vector<Saved> tensors;  // in an order that the shards agree on
};

Place add_tensor(Share& share, bool is_model, const std::string& name, const at::Tensor& tensor) {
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
      share.optimizer[name] = {.kind = state.kind,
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
  const at::Tensor generator = dispatch::copy_of(dispatch::default_generator()).get_state();
  share.tensors.push_back(
      {generator, {add_tensor(share, /*is_model=*/false, generator_name(rank), generator)}});
  if (request.optimizer.get) {
    add_optimizer(share, request.optimizer.get(), EntryFinder(request.entries));
  }
}

// One of a rank's files, until it is committed.
class PendingFile {
 public:
  PendingFile(std::filesystem::path folder, std::string file, const TensorsByName& tensors)
      : path_(std::move(folder) / (file + kPending)), file_(std::move(file)), tensors_(tensors) {}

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
  attempt([&] {
    if (exists_by_now((folder / training_file(save_id, rank)).parent_path())) return;
    refuse("rank ", rank, " does not see the folder that rank 0 made at ", folder,
           ". Save on a file system that all ranks share.");
  });
  try {
    for (const Saved& saved : share.tensors) {
      release_memory_of_whole(saved.tensor);
      const at::Tensor whole = is_sharded(saved.tensor) ? full_tensor(saved.tensor) : saved.tensor;
      for (const Place& place : saved.places)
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

}  // namespace

void save(const Request& request, int64_t steps, const Team& team) {
  on_behalf_of(request.caller, [&] {
    Share share;
    list_share(share, request, team.rank);
    std::optional<FolderLock> claim;
    if (team.rank == 0) claim.emplace(request.folder);
    const std::string save_id = team.sync(claim ? new_save_id() : "").at(0);
    const std::vector<std::string> parts =
        team.sync(write_share(share, request.folder, save_id, team.rank));
    if (claim) {
      const Stored written(request.folder, joint_index(request, steps, parts));
      written.check_headers();  // a rank may have written to a disk of its own
      claim->commit(written.index.text());
      claim.reset();
    }
    team.sync("");
  });
}

}  // namespace headrace::checkpoint
