// Rank 0 claims the folder, every rank writes its files, and rank 0 commits their joint index.
#include <c10/core/GradMode.h>

#include <optional>

#include "headrace/checkpoint/checkpoint.h"
#include "headrace/checkpoint/fields.h"
#include "headrace/checkpoint/folder.h"
#include "headrace/dispatch/random.h"
#include "headrace/shard/shard.h"

namespace headrace::checkpoint {
namespace {

using TensorsByName = std::map<std::string, at::Tensor>;

// A sharded tensor, and where its whole goes: nowhere on a rank that only helps to gather it.
struct Gathering {
  at::Tensor tensor;
  std::vector<at::Tensor*> places;
};

// What one rank saves.
struct Share {
  TensorsByName model;
  TensorsByName training;
  std::map<std::string, Optimized> optimizer;
  std::vector<Gathering> gatherings;  // in an order that the shards agree on
};

// It comes after a sync point and before any writing, so that no rank which has failed alone leaves
// the others in a collective.
void gather_wholes(const Share& share) {
  const c10::NoGradGuard no_grad;
  for (const auto& [tensor, places] : share.gatherings) {
    if (!is_sharded(tensor)) continue;
    const at::Tensor whole = full_tensor(tensor).cpu();
    for (at::Tensor* place : places) *place = whole;
  }
}

at::Tensor* add_tensor(TensorsByName& tensors, const std::string& name, const at::Tensor& tensor) {
  StoredType::of(tensor, name);  // refuses before the folder is touched
  if (tensor.is_meta()) {
    refuse('"', name, "\" is on the meta device, so it has no values to save. Pass weights=, and ",
           "call prepare first.");
  }
  const auto [place, is_new] = tensors.emplace(name, tensor);
  if (!is_new) refuse("two tensors are named \"", name, "\".");
  return &place->second;
}

void add_optimizer(Share& share, const OptimizerState& state, const EntryFinder& find) {
  const KeepTensor keep = [&](std::string name, const at::Tensor& tensor) {
    while (share.training.contains(name)) name += '_';
    share.gatherings.push_back({tensor, {add_tensor(share.training, name, tensor)}});
    return name;
  };
  const KeepTensor gather_only = [&](std::string name, const at::Tensor& tensor) {
    share.gatherings.push_back({.tensor = tensor});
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
    if (entry.is_saved || entry.is_gathered) share.gatherings.push_back({.tensor = entry.tensor});
    if (!entry.is_saved) continue;
    // A tied weight is written under each name, as load_state_dict wants it.
    for (const std::string& name : entry.names) {
      TensorsByName& tensors = name.starts_with(kLossPrefix) ? share.training : share.model;
      share.gatherings.back().places.push_back(add_tensor(tensors, name, entry.tensor));
    }
  }
  add_tensor(share.training, generator_name(rank),
             dispatch::copy_of(dispatch::default_generator()).get_state());
  if (request.optimizer.get) {
    add_optimizer(share, request.optimizer.get(), EntryFinder(request.entries));
  }
}

Records write_pending(const std::filesystem::path& folder, const std::string& file,
                      const TensorsByName& tensors) {
  Records records;
  if (tensors.empty()) return records;
  for (const auto& [name, checksum] : write_safetensors(folder / (file + kPending), tensors)) {
    records[name] = {.name = name,
                     .type = StoredType::of(tensors.at(name), name),
                     .file = file,
                     .checksum = checksum};
  }
  return records;
}

// Returns the index of these files alone. Once a rank has said it, only rank 0 knows whether they
// are committed, so only a failure in here lets the rank remove them.
std::string write_share(const Share& share, const std::filesystem::path& folder,
                        const std::string& save_id, int rank) {
  const std::string model = model_file(save_id, rank);
  const std::string training = training_file(save_id, rank);
  if (!exists_by_now((folder / training).parent_path())) {
    refuse("rank ", rank, " does not see the folder that rank 0 made at ", folder,
           ". Save on a file system that all ranks share.");
  }
  try {
    return Index{.model = write_pending(folder, model, share.model),
                 .training = write_pending(folder, training, share.training),
                 .optimizer = share.optimizer}
        .text();
  } catch (...) {
    std::error_code ignored;
    for (const std::string& file : {model, training}) {
      std::filesystem::remove(folder / (file + kPending), ignored);
    }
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
    gather_wholes(share);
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
