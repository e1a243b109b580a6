#include "headrace/checkpoint/weights.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include <algorithm>
#include <utility>

#include "headrace/checkpoint/checkpoint.h"
#include "headrace/checkpoint/export.h"
#include "headrace/checkpoint/folder.h"

namespace headrace::checkpoint {

namespace fs = std::filesystem;

namespace {

constexpr const char* kWeightsCaller = "Pipeline";

// How a name in the files differs from the model's. At most one of the two is not empty.
struct Renaming {
  std::string dropped;
  std::string added;

  bool operator==(const Renaming&) const = default;
};

struct Match {
  std::string name;  // in the files
  Renaming renaming;
};

// With its dot, or empty.
std::string first_part(const std::string& name) { return name.substr(0, name.find('.') + 1); }

// Integers and floats of 8 bits or fewer stand for real numbers only together with their scales.
bool is_convertible(c10::ScalarType from, c10::ScalarType to) {
  const auto is_real = [](c10::ScalarType type) {
    return c10::isFloatingType(type) && c10::elementSize(type) > 1;
  };
  const auto is_whole = [](c10::ScalarType type) { return c10::isIntegralType(type, true); };
  return from == to || (is_real(from) && is_real(to)) || (is_whole(from) && is_whole(to)) ||
         (c10::isComplexType(from) && c10::isComplexType(to));
}

bool have_same_bytes(const at::Tensor& first, const at::Tensor& second) {
  const auto bytes = [](const at::Tensor& tensor) { return tensor.reshape(-1).view(c10::kByte); };
  return bytes(first).equal(bytes(second));
}

}  // namespace

class Weights::Source {
 public:
  explicit Source(const fs::path& path) : path_(path) {
    if (!fs::exists(path)) {
      refuse("weights names ", path, ", which does not exist. Pass a checkpoint, a folder of ",
             "safetensors files or one such file.");
    }
    if (!fs::is_directory(path)) {
      add_file(path);
    } else if (fs::exists(path / kIndexName)) {
      add_checkpoint();
    } else if (fs::exists(path / kHubFile)) {
      add_file(path_within(path, kHubFile));
    } else if (fs::exists(path / kHubIndex)) {
      add_shards();
    } else {
      add_every_file();
    }
    for (const auto& [name, location] : locations_) prefixes_.insert(first_part(name));
    prefixes_.erase("");
  }

  Source(fs::path path, const LazyTensors& tensors) : path_(std::move(path)) {
    for (const auto& [name, tensor] : tensors) {
      locations_[name] = {StoredType::of(tensor.outline, name), path_, tensor.read};
      prefixes_.insert(first_part(name));
    }
    prefixes_.erase("");
  }

  // They keep `self` alive.
  static LazyTensors list(const std::shared_ptr<const Source>& self) {
    LazyTensors tensors;
    for (const auto& [name, location] : self->locations_) {
      const std::optional<c10::ScalarType> dtype = location.type.scalar_type();
      if (!dtype) continue;
      tensors[name] = {at::empty(location.type.sizes(), at::device(c10::kMeta).dtype(dtype)),
                       [self, read = location.read] { return on_behalf_of(kWeightsCaller, read); }};
    }
    return tensors;
  }

  // Those of the entry's names that fit in the most direct way.
  [[nodiscard]] std::vector<Match> matches(const Entry& entry) const {
    std::vector<Match> exact;
    std::vector<Match> shorter;
    std::vector<Match> longer;
    const auto offer = [&](std::vector<Match>& list, Match match) {
      if (locations_.contains(match.name)) list.push_back(std::move(match));
    };
    for (const std::string& name : entry.names) {
      offer(exact, {.name = name});
      if (const std::string part = first_part(name); !part.empty() && !prefixes_.contains(part)) {
        offer(shorter, {.name = name.substr(part.size()), .renaming = {.dropped = part}});
      }
      for (const std::string& prefix : prefixes_) {
        offer(longer, {.name = prefix + name, .renaming = {.added = prefix}});
      }
    }
    if (!exact.empty()) return exact;
    shorter.insert(shorter.end(), longer.begin(), longer.end());
    return shorter;
  }

  void check(const std::vector<Entry>& entries) const {
    std::vector<std::string> missing;
    for (const Entry& entry : entries) {
      if (matches(entry).empty()) missing.push_back(entry.names.at(0));
    }
    if (!missing.empty()) refuse_missing(missing);
    std::map<std::string, const Entry*> takers;
    for (const Entry& entry : entries) {
      const std::string name = checked_matches(entry)[0].name;
      const auto [taker, is_first] = takers.emplace(name, &entry);
      if (is_first) continue;
      refuse('"', name, "\" in ", path_, " could be the model's \"", taker->second->names[0],
             "\" or its \"", entry.names[0], "\". Save the weights under the model's own names.");
    }
    check_one_renaming(entries);
  }

  [[nodiscard]] at::Tensor read(const Entry& entry) const {
    const std::vector<Match> found = checked_matches(entry);
    const std::string& name = found[0].name;
    at::Tensor stored = locations_.at(name).read().contiguous();
    for (const Match& tied : found) {
      if (tied.name == name || have_same_bytes(locations_.at(tied.name).read(), stored)) continue;
      refuse("the model ties \"", tied.name, "\" to \"", name, "\", but they differ in ", path_,
             ". Build the model without the tie.");
    }
    const at::Tensor& like = entry.tensor;
    if (stored.dtype() == like.dtype() && stored.strides() == like.strides()) return stored;
    at::Tensor result =
        at::empty_strided(like.sizes(), like.strides(), stored.options().dtype(like.dtype()));
    overwrite(result, stored);
    return result;
  }

 private:
  struct Location {
    StoredType type;
    fs::path path;
    std::function<at::Tensor()> read;
  };

  static Location within(const SafetensorsFile& file, const std::string& name,
                         std::optional<uint32_t> checksum = std::nullopt) {
    return {file.slots().at(name).type, file.path(),
            [&file, name, checksum] { return file.read(name, checksum); }};
  }

  const SafetensorsFile& open(const fs::path& file) {
    return files_.try_emplace(file, file).first->second;
  }

  void add_file(const fs::path& path) {
    const SafetensorsFile& file = open(path);
    for (const auto& [name, slot] : file.slots()) {
      const auto [known, is_new] = locations_.emplace(name, within(file, name));
      if (is_new) continue;
      refuse('"', name, "\" is in both ", known->second.path, " and ", path,
             ". Pass one file as weights, or a folder with one model.");
    }
  }

  void add_checkpoint() {
    Stored& stored = checkpoint_.emplace(path_, Index::read(path_));
    for (const Records* records : {&stored.index.model, &stored.index.training}) {
      for (const auto& [name, record] : *records) {
        if (records == &stored.index.training && !name.starts_with(kLossPrefix)) continue;
        locations_[name] = within(stored.file_of(record), name, record.checksum);
      }
    }
  }

  void add_shards() {
    const File index = File::open(path_within(path_, kHubIndex));
    const Json root = parse_json(read_json_text(index, 0, index.size()), index.path());
    std::map<std::string, std::vector<std::string>> names_by_shard;
    interpreting(index.path(), [&] {
      for (const auto& [name, shard] : members(root.at("weight_map"))) {
        names_by_shard[shard.get<std::string>()].push_back(name);
      }
    });
    for (const auto& [shard, names] : names_by_shard) {
      const SafetensorsFile& file = open(locate(path_, shard));
      for (const std::string& name : names) {
        if (!file.slots().contains(name)) {
          refuse_damaged(file.path(), "it lacks \"", name, "\", which ", kHubIndex, " puts there");
        }
        locations_[name] = within(file, name);
      }
    }
  }

  void add_every_file() {
    std::set<std::string> names;
    for (const fs::directory_entry& entry : fs::directory_iterator(path_)) {
      if (entry.path().extension() == ".safetensors") names.insert(entry.path().filename());
    }
    if (names.empty() && fs::exists(path_ / ".metadata"))
      refuse("weights names ", path_,
             ", a distributed checkpoint. In Python, name its .metadata file.");
    if (names.empty()) {
      refuse(
          "weights names ", path_, ", which holds no .safetensors file. Pickled weights, such ",
          "as pytorch_model.bin, are read only for a model of Transformers: convert them first.");
    }
    for (const std::string& name : names) add_file(path_within(path_, name));
  }

  [[noreturn]] void refuse_missing(const std::vector<std::string>& missing) const {
    std::vector<std::string> held;
    held.reserve(locations_.size());
    for (const auto& [name, location] : locations_) held.push_back(name);
    refuse("the weights at ", path_, " lack ", some_of(missing), ". They hold ",
           held.empty() ? "nothing" : some_of(held), ". Pass the weights of this model.");
  }

  [[nodiscard]] std::vector<Match> checked_matches(const Entry& entry) const {
    std::vector<Match> found = matches(entry);
    if (found.empty()) refuse_missing({entry.names.at(0)});
    for (const Match& match : found) {
      if (match.renaming != found[0].renaming) {
        refuse("the model's \"", entry.names[0], "\" could be \"", found[0].name, "\" or \"",
               match.name, "\" in ", path_, ". Save the weights under the model's own names.");
      }
      check_type(entry, match.name);
    }
    return found;
  }

  void check_type(const Entry& entry, const std::string& name) const {
    const fs::path& file = locations_.at(name).path;
    const StoredType& type = locations_.at(name).type;
    if (entry.tensor.sizes() != c10::IntArrayRef(type.sizes())) {
      refuse('"', name, "\" has the shape [", join(type.sizes()), "] in ", file, " but ",
             entry.tensor.sizes(), " in the model. Pass the weights of this model.");
    }
    if (!type.scalar_type() || !is_convertible(*type.scalar_type(), entry.tensor.scalar_type())) {
      refuse('"', name, "\" is ", type.dtype, " in ", file, " but ", entry.tensor.scalar_type(),
             " in the model, and no plain cast is right between them. ",
             "Pass weights that are not quantized.");
    }
  }

  // A prefix that only the model has is that of its base, beside which a head keeps its own names.
  // One that only the files have must be on every name.
  void check_one_renaming(const std::vector<Entry>& entries) const {
    const auto renamed = std::ranges::find_if(
        entries, [&](const Entry& entry) { return matches(entry)[0].renaming != Renaming(); });
    if (renamed == entries.end()) return;
    const Match first = matches(*renamed)[0];
    for (const Entry& entry : entries) {
      const Match match = matches(entry)[0];
      if (match.renaming == first.renaming) continue;
      if (match.renaming == Renaming() && first.renaming.added.empty()) continue;
      refuse("the weights at ", path_, " lack \"", renamed->names[0], "\". It cannot be their \"",
             first.name, "\" while \"", entry.names[0], "\" is their \"", match.name,
             "\". Save the weights under the model's own names.");
    }
  }

  fs::path path_;
  std::optional<Stored> checkpoint_;
  std::map<fs::path, SafetensorsFile> files_;
  std::map<std::string, Location> locations_;
  std::set<std::string> prefixes_;  // the first parts of their names
};

LazyTensors stored_tensors(const fs::path& path) {
  return Weights::Source::list(Weights(path).source_);
}

Weights::Weights(const fs::path& path, const Conversion& conversion)
    : source_(on_behalf_of(kWeightsCaller, [&] {
        const std::optional<LazyTensors> converted = conversion ? conversion() : std::nullopt;
        return converted ? std::make_shared<const Source>(path, *converted)
                         : std::make_shared<const Source>(path);
      })) {}

Weights::~Weights() = default;

void Weights::check(const std::vector<Entry>& entries) const {
  on_behalf_of(kWeightsCaller, [&] { source_->check(entries); });
}

bool Weights::has(const Entry& entry) const { return !source_->matches(entry).empty(); }

at::Tensor Weights::read(const Entry& entry) const {
  return on_behalf_of(kWeightsCaller, [&] { return source_->read(entry); });
}

}  // namespace headrace::checkpoint
