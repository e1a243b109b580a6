// Reads everything twice: to check it, and once all ranks have, to restore it. So a refusal changes
// nothing, and yet no second copy of the model is ever in memory.
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <mutex>
#include <set>

#include "headrace/base/progress.h"
#include "headrace/checkpoint/checkpoint.h"
#include "headrace/checkpoint/fields.h"
#include "headrace/checkpoint/file.h"
#include "headrace/checkpoint/folder.h"
#include "headrace/dispatch/random.h"
#include "headrace/shard/shard.h"

namespace headrace::checkpoint {
namespace {

// Optimizers count steps on the CPU, and fused ones need state in their parameter's strides. A
// sharded parameter's state is sharded alike.
at::Tensor beside(const at::Tensor& parameter, const at::Tensor& state, const std::string& field) {
  if (field == "step") return state;
  if (state.sizes() != parameter.sizes() || (parameter.is_contiguous() && !is_sharded(parameter))) {
    return state.to(parameter.device());
  }
  const c10::NoGradGuard no_grad;
  return at::empty_like(parameter, state.scalar_type()).copy_(state);
}

class Loader {
 public:
  Loader(const Request& request, const Team& team)
      : request_(request),
        team_(team),
        find_(request.entries),
        stored_(request.folder, Index::read(request.folder)) {}

  [[nodiscard]] const Index& index() const { return stored_.index; }

  void check() {
    check_names();
    for (const Entry& entry : request_.entries) check_types(entry);
    const bool has_weights_alone = !request_.optimizer.get && lacks_training_files();
    stored_.check_headers(team_.rank, team_.size, has_weights_alone);
    if (request_.optimizer.get) check_optimizer();
    for (const Entry& entry : request_.entries) {
      if (!entry.is_held) continue;
      Progress::note("checking " + entry.names[0]);
      for (const std::string& name : entry.names) stored_.verify(*record_of(name));
    }
    for (const std::string& name : request_.extras.names) read_extra(name);
    request_.extras.check(extras_);
    if (!has_weights_alone) read_generator();
  }

  void restore() {
    for (const Entry& entry : request_.entries) {
      if (!entry.is_held) continue;
      Progress::note("reading " + entry.names[0]);
      overwrite(entry.tensor, stored_.read(*record_of(entry.names.at(0))));
      release_memory_of_whole(entry.tensor);
    }
    if (request_.optimizer.get) restore_optimizer();
    request_.extras.set(extras_);
    if (!generator_state_.defined()) return;
    at::Generator generator = dispatch::default_generator();
    const std::scoped_lock lock(generator.mutex());
    generator.set_state(generator_state_);
  }

 private:
  using Decode = std::function<Fields(const Json& state, const at::Tensor& parameter)>;

  [[nodiscard]] std::filesystem::path index_path() const { return request_.folder / kIndexName; }

  [[nodiscard]] const Record* record_of(const std::string& name) const {
    const Records& records = name.starts_with(kLossPrefix) ? index().training : index().model;
    const auto found = records.find(name);
    return found == records.end() ? nullptr : &found->second;
  }

  [[nodiscard]] const Record& training_record(const std::string& name) const {
    const auto found = index().training.find(name);
    if (found == index().training.end()) refuse_damaged(index_path(), "it lacks \"", name, '"');
    return found->second;
  }

  void check_names() const {
    std::set<std::string> own;
    std::vector<std::string> missing;
    std::vector<std::string> extra;
    for (const Entry& entry : request_.entries) own.insert(entry.names.begin(), entry.names.end());
    for (const std::string& name : own) {
      if (record_of(name) == nullptr) missing.push_back(name);
    }
    for (const auto& [name, record] : index().model) {
      if (!own.contains(name)) extra.push_back(name);
    }
    if (missing.empty() && extra.empty()) return;
    refuse(request_.folder, " is of another model.",
           missing.empty() ? "" : concat(" It lacks ", some_of(missing), '.'),
           extra.empty() ? "" : concat(" The model lacks ", some_of(extra), '.'),
           " Build the model that was saved.");
  }

  void check_types(const Entry& entry) const {
    const std::string& first = entry.names.at(0);
    const StoredType type = StoredType::of(entry.tensor, first);
    for (const std::string& name : entry.names) {
      const Record& record = *record_of(name);
      if (record.type != type) {
        refuse('"', name, "\" is ", record.type, " in ", request_.folder / record.file, " but ",
               type, " in the model. Build the model that was saved.");
      }
      if (record.checksum != record_of(first)->checksum) {
        refuse("the model ties \"", name, "\" to \"", first, "\", but they differ in ",
               request_.folder, ". Build the model that was saved.");
      }
    }
    if (entry.is_held && entry.tensor.is_meta()) {
      refuse('"', first, "\" is on the meta device, so there is no memory to load it into. Pass ",
             "the checkpoint as weights= too, and call prepare first.");
    }
  }

  // As when only the files directly in the folder have been copied.
  [[nodiscard]] bool lacks_training_files() const {
    return !exists_by_now(request_.folder /
                          std::filesystem::path(training_file("", 0)).parent_path());
  }

  void read_extra(const std::string& name) {
    const Record* chosen = nullptr;
    bool are_alike = true;
    for (int64_t rank = 0; rank < std::min(index().ranks, std::ssize(index().training)); ++rank) {
      const auto found = index().training.find(extra_name(rank, name));
      if (found == index().training.end()) continue;
      const bool is_own = index().ranks == team_.size && rank == team_.rank;
      are_alike = is_own ||
                  (are_alike && (chosen == nullptr || chosen->checksum == found->second.checksum));
      if (chosen == nullptr || is_own) chosen = &found->second;
      if (is_own) break;
    }
    if (!are_alike) {
      refuse("the ranks that saved ", request_.folder, " had different states of \"", name,
             "\". Load it on ", counted(index().ranks, "rank"), ", or leave that out.");
    }
    if (chosen == nullptr) return;
    const at::Tensor bytes = stored_.read(*chosen);
    extras_[name].assign(static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes());
  }

  void read_generator() {
    const Record& record =
        training_record(generator_name(index().ranks == team_.size ? team_.rank : 0));
    generator_state_ = stored_.read(record);
    try {
      dispatch::copy_of(dispatch::default_generator()).set_state(generator_state_);
    } catch (const c10::Error&) {
      refuse_damaged(request_.folder / record.file, '"', record.name, "\" is no generator's state");
    }
  }

  [[nodiscard]] const Optimized* optimized(const Entry* entry) const {
    if (entry == nullptr) return nullptr;
    for (const std::string& name : entry->names) {
      const auto found = index().optimizer.find(name);
      if (found != index().optimizer.end()) return &found->second;
    }
    return nullptr;
  }

  // A group takes the options that all its parameters were saved with.
  [[nodiscard]] std::optional<Fields> options_for(const OptimizerState::Group& group) const {
    const Entry* first = nullptr;
    for (const OptimizerState::Member& member : group.members) {
      const Entry* entry = find_(member.parameter);
      const Optimized* saved = optimized(entry);
      if (saved == nullptr) continue;
      if (saved->kind != group.kind) {
        refuse(request_.folder, " was saved with ", saved->kind, ", but the optimizer is ",
               group.kind, ". Pass the same kind, or none.");
      }
      if (first == nullptr) first = entry;
      if (saved->options == optimized(first)->options) continue;
      refuse("one group of the optimizer holds \"", first->names[0], "\" and \"", entry->names[0],
             "\", but ", request_.folder,
             " has other options for each: ", optimized(first)->options, " and ", saved->options,
             ". Put them in separate groups.");
    }
    if (first == nullptr) return std::nullopt;
    return decode_fields(optimized(first)->options, [&](auto&, auto& field) -> at::Tensor {
      refuse_damaged(index_path(), "the option \"", field, "\" is a tensor");
    });
  }

  [[nodiscard]] OptimizerState saved_optimizer(const Decode& decode) const {
    OptimizerState state = optimizer_;
    interpreting(index_path(), [&] {
      for (OptimizerState::Group& group : state.groups) {
        group.options = options_for(group);
        for (OptimizerState::Member& member : group.members) {
          const Entry* entry = find_(member.parameter);
          const Optimized* saved = optimized(entry);
          if (saved != nullptr && entry->is_held) {
            member.state = decode(saved->state, member.parameter);
          }
        }
      }
    });
    return state;
  }

  void check_optimizer() {
    optimizer_ = request_.optimizer.get();
    if (index().optimizer.empty()) {
      refuse(request_.folder, " was saved without an optimizer. Load it without one.");
    }
    std::vector<std::string> unsaved;
    for (OptimizerState::Group& group : optimizer_.groups) {
      for (auto& [parameter, state] : group.members) {
        state.reset();
        const Entry* entry = find_(parameter);
        if (entry == nullptr) {
          refuse("the optimizer has a parameter of shape ", parameter.sizes(), " that is not the ",
                 "model's. Pass the optimizer of this model.");
        }
        if (!optimized(entry) && parameter.requires_grad()) unsaved.push_back(entry->names[0]);
      }
    }
    request_.optimizer.check(saved_optimizer([&](const Json& state, const at::Tensor&) {
      return decode_fields(state, [&](auto& name, auto&) { return verified_outline(name); });
    }));
    if (unsaved.empty()) return;
    warn(concat(request_.caller, ": the optimizer saved in ", request_.folder, " did not hold ",
                some_of(unsaved), ", whose state stays as it is."));
  }

  at::Tensor verified_outline(const std::string& name) {
    const Record& record = training_record(name);
    stored_.verify(record);
    return at::empty(record.type.sizes(), at::device(c10::kMeta).dtype(record.type.scalar_type()));
  }

  void restore_optimizer() {
    // The old state goes first, to make room.
    request_.optimizer.set(
        saved_optimizer([](const Json&, const at::Tensor&) { return Fields(); }));
    request_.optimizer.set(saved_optimizer([&](const Json& state, const at::Tensor& parameter) {
      return decode_fields(state, [&](auto& name, auto& field) {
        at::Tensor own = beside(parameter, stored_.read(training_record(name)), field);
        release_memory_of_whole(own);
        return own;
      });
    }));
  }

  const Request& request_;
  const Team& team_;
  EntryFinder find_;
  Stored stored_;
  OptimizerState optimizer_;  // its groups and parameters, with no state
  at::Tensor generator_state_;
  Extras::Bytes extras_;
};

void agree_on_one_checkpoint(const Request& request, const Index& index, const Team& team) {
  const std::vector<std::string> said = team.sync(concat(crc32(join(index.files()))));
  const auto other = std::ranges::find_if(said, [&](auto& each) { return each != said[0]; });
  if (other == said.end()) return;
  refuse("ranks 0 and ", other - said.begin(), " find different checkpoints at ", request.folder,
         ". Load from one folder that all ranks share.");
}

}  // namespace

int64_t load(const Request& request, const Team& team) {
  const Progress progress(team.rank == 0 ? "loading" : "");
  Loader loader = on_behalf_of(request.caller, [&] { return Loader(request, team); });
  on_behalf_of(request.caller, [&] {
    loader.check();
    agree_on_one_checkpoint(request, loader.index(), team);
  });
  on_behalf_of(request.caller + " restored only a part", [&] { loader.restore(); });
  team.sync("");
  return loader.index().steps;
}

}  // namespace headrace::checkpoint
