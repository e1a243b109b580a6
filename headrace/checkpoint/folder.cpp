#include "headrace/checkpoint/folder.h"

#include <fnmatch.h>

#include <iomanip>
#include <random>
#include <vector>

#include "headrace/checkpoint/file.h"

namespace headrace::checkpoint {
namespace {

constexpr const char* kFormatName = "headrace-checkpoint";
constexpr std::string_view kSealKey = ",\n \"crc32\": ";

// The last field is the checksum of the bytes before it, so that it needs no canonical JSON.
std::string sealed(std::string_view body) { return concat(body, kSealKey, crc32(body), "\n}\n"); }

Json records_to_json(const Records& records) {
  Json object = Json::object();
  for (const auto& [name, record] : records) {
    const Json piece = {{"file", record.file}, {"crc32", record.checksum}};
    object[name] = {{"dtype", record.type.dtype},
                    {"shape", record.type.shape},
                    {"pieces", Json::array({piece})}};
  }
  return object;
}

Records parse_records(const Json& object, const std::filesystem::path& file) {
  Records records;
  for (const auto& [name, fields] : members(object)) {
    const Json& pieces = fields.at("pieces");
    if (pieces.size() != 1) refuse_damaged(file, '"', name, "\" is not in one piece");
    const Record& record =
        records[name] = {.name = name,
                         .type = {.dtype = fields.at("dtype").get<std::string>(),
                                  .shape = naturals(fields.at("shape"))},
                         .file = pieces.at(0).at("file").get<std::string>(),
                         .checksum = static_cast<uint32_t>(natural(pieces.at(0).at("crc32")))};
    if (!record.type.scalar_type()) refuse_damaged(file, '"', name, "\" is ", record.type);
  }
  return records;
}

void check_format(const Json& root, const std::string& text, const std::filesystem::path& file) {
  if (root.at("format") != kFormatName) refuse_damaged(file, "its format is not ", kFormatName);
  const int64_t version = natural(root.at("version"));
  if (version > kFormatVersion) {
    refuse(file, " has format version ", version, ", but this Headrace knows only up to ",
           kFormatVersion, ". Upgrade Headrace.");
  }
  if (text != sealed(std::string_view(text).substr(0, text.rfind(kSealKey)))) {
    refuse_damaged(file, "it does not have the checksum that it was saved with");
  }
}

}  // namespace

Index Index::parse(const std::string& text, const std::filesystem::path& file) {
  const Json root = parse_json(text, file);
  return interpreting(file, [&] {
    check_format(root, text, file);
    Index index{.steps = natural(root.at("steps")),
                .ranks = natural(root.at("ranks")),
                .model = parse_records(root.at("model"), file),
                .training = parse_records(root.at("training"), file)};
    for (const auto& [name, fields] : members(root.at("optimizer"))) {
      index.optimizer[name] = {.kind = fields.at("kind").get<std::string>(),
                               .options = fields.at("options"),
                               .state = fields.at("state")};
    }
    return index;
  });
}

Index Index::read(const std::filesystem::path& folder) {
  if (!std::filesystem::exists(folder / kIndexName)) {
    refuse("there is no checkpoint at ", folder, ": ",
           std::filesystem::exists(folder) ? concat("it has no ", kIndexName) : "it does not exist",
           ". Pass a folder that save wrote, or give other safetensors to weights=.");
  }
  const File file = File::open(path_within(folder, kIndexName));
  return parse(read_json_text(file, 0, file.size()), file.path());
}

std::string Index::text() const {
  Json root = {{"format", kFormatName},
               {"version", kFormatVersion},
               {"steps", steps},
               {"ranks", ranks},
               {"model", records_to_json(model)},
               {"training", records_to_json(training)},
               {"optimizer", Json::object()}};
  for (const auto& [name, each] : optimizer) {
    root["optimizer"][name] = {
        {"kind", each.kind}, {"options", each.options}, {"state", each.state}};
  }
  const std::string whole = root.dump(1);
  std::string text = sealed(std::string_view(whole).substr(0, whole.rfind('\n')));
  if (text.size() > kMostJsonBytes) {
    refuse("the index would have ", text.size(), " bytes, and the limit is ", kMostJsonBytes,
           ". Keep the optimizer's long lists in tensors.");
  }
  return text;
}

std::set<std::string> Index::files() const {
  std::set<std::string> names;
  for (const Records* records : {&model, &training}) {
    for (const auto& [name, record] : *records) names.insert(record.file);
  }
  return names;
}

namespace fs = std::filesystem;

namespace {

constexpr const char* kTrainingFolder = "training";
constexpr int kIdDigits = 16;
constexpr int kRankDigits = 5;

std::string file_ending(const std::string& save_id, int rank) {
  return concat(save_id, '-', std::setfill('0'), std::setw(kRankDigits), rank, ".safetensors");
}

bool is_data_file(const std::string& name) {
  const std::string ending =
      concat(join(std::vector<std::string>(kIdDigits, "[0-9a-f]"), ""), '-',
             join(std::vector<std::string>(kRankDigits, "[0-9]"), ""), ".safetensors");
  return fnmatch(("model-" + ending).c_str(), name.c_str(), 0) == 0 ||
         fnmatch(concat(kTrainingFolder, "/state-", ending).c_str(), name.c_str(), 0) == 0;
}

// The name that a pending file of ours is waiting for, and else nothing.
std::string awaited_name(const std::string& name) {
  if (!name.ends_with(kPending)) return "";
  const std::string awaited = name.substr(0, name.rfind(kPending));
  return awaited == kIndexName || is_data_file(awaited) ? awaited : "";
}

// With the contents of the training folder in its place.
std::vector<std::string> names_in(const fs::path& folder) {
  std::vector<std::string> names;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const fs::path name = entry.path().filename();
    if (name != kTrainingFolder) {
      names.push_back(name);
      continue;
    }
    if (!fs::is_directory(entry.symlink_status())) {
      refuse(entry.path(),
             " is a link or a file, where a checkpoint has a folder. Save elsewhere.");
    }
    for (const fs::directory_entry& inner : fs::directory_iterator(entry)) {
      names.push_back(name / inner.path().filename());
    }
  }
  return names;
}

void make_durably(const fs::path& folder) {
  if (fs::exists(folder)) return;
  make_durably(folder.parent_path());
  fs::create_directory(folder);
  File::open_folder(folder.parent_path()).sync();
}

File made_folder(const fs::path& folder) {
  if (folder.empty()) refuse("the path is empty. Name a folder.");
  make_durably(fs::absolute(folder));
  if (!fs::is_directory(folder)) refuse(folder, " is a file, but a checkpoint is a folder.");
  return File::open_folder(folder);
}

std::set<std::string> files_to_keep(const fs::path& folder) {
  if (fs::exists(fs::symlink_status(folder / kIndexName))) {
    try {
      return Index::read(folder).files();
    } catch (const Refusal& refusal) {
      refuse("will not save over a folder that it cannot read. ", refusal.what(),
             " Or save elsewhere.");
    }
  }
  for (const std::string& name : names_in(folder)) {
    // File systems and file managers leave these in a folder that users take for empty.
    if (!awaited_name(name).empty() || name == "lost+found" || name.starts_with('.')) continue;
    refuse(folder, " is not a checkpoint, and holds ", fs::path(name),
           ". Save to a new or empty folder.");
  }
  return {};
}

}  // namespace

std::string new_save_id() {
  std::random_device source;
  return concat(std::hex, std::setfill('0'), std::setw(kIdDigits),
                std::uniform_int_distribution<uint64_t>()(source));
}

std::string model_file(const std::string& save_id, int rank) {
  return "model-" + file_ending(save_id, rank);
}

std::string training_file(const std::string& save_id, int rank) {
  return concat(kTrainingFolder, "/state-", file_ending(save_id, rank));
}

bool exists_by_now(const fs::path& path) {
  if (fs::exists(path)) return true;
  fs::path above;
  for (const fs::path& name : fs::absolute(path).parent_path()) {
    std::error_code unreadable;
    const fs::directory_iterator opened(above /= name, unreadable);
  }
  return fs::exists(path);
}

fs::path locate(const fs::path& folder, const std::string& name) {
  for (const std::string& each : {name, name + kPending}) {
    if (fs::path path = path_within(folder, each); exists_by_now(path)) return path;
  }
  refuse(folder / name, " is missing. Every rank must see the whole folder.");
}

FolderLock::FolderLock(const fs::path& folder) : folder_(made_folder(folder)) {
  if (!folder_.try_lock()) {
    refuse("another save is writing to ", folder, ". Give each job a folder of its own.");
  }
  tidy();
  fs::create_directory(folder / kTrainingFolder);
}

FolderLock::~FolderLock() {
  try {
    tidy();
  } catch (...) {  // NOLINT(bugprone-empty-catch)
    // The checkpoint is whole, and the next save tidies or says why it cannot.
  }
}

void FolderLock::commit(const std::string& index_text) const {
  const fs::path& folder = folder_.path();
  const File index = File::create(folder / concat(kIndexName, kPending));
  index.write(0, index_text);
  index.sync();
  File::open_folder(folder / kTrainingFolder).sync();
  folder_.sync();
  fs::rename(index.path(), folder / kIndexName);
  folder_.sync();
}

// Removing a large file is slow, so the old ones are first only renamed out of the way.
void FolderLock::tidy() const {
  const fs::path& folder = folder_.path();
  const std::set<std::string> kept = files_to_keep(folder);
  folder_.sync();  // no file goes before the index that disowns it is on the disk
  for (const std::string& name : names_in(folder)) {
    if (is_data_file(name) && !kept.contains(name)) {
      fs::rename(folder / name, folder / (name + kPending));
    }
  }
  std::vector<std::string> stale;
  for (const std::string& name : names_in(folder)) {
    const std::string awaited = awaited_name(name);
    if (awaited.empty()) continue;
    if (kept.contains(awaited)) {
      fs::rename(folder / name, folder / awaited);
    } else {
      stale.push_back(name);
    }
  }
  for (const std::string& name : stale) fs::remove(folder / name);
}

namespace {

void check_holds(const SafetensorsFile& file, const Record& record) {
  const auto slot = file.slots().find(record.name);
  if (slot != file.slots().end() && slot->second.type == record.type) return;
  refuse_damaged(file.path(), "the index says that it holds \"", record.name, "\" as ", record.type,
                 ", and it does not");
}

}  // namespace

const SafetensorsFile& Stored::file_of(const Record& record) {
  auto file = files_.find(record.file);
  if (file == files_.end()) file = files_.emplace(record.file, locate(folder, record.file)).first;
  check_holds(file->second, record);
  return file->second;
}

void Stored::check_headers(size_t first, size_t stride, bool of_model_alone) const {
  std::map<std::string, std::vector<const Record*>> by_file;
  for (const Records* records : {&index.model, &index.training}) {
    if (of_model_alone && records != &index.model) continue;
    for (const auto& [name, record] : *records) by_file[record.file].push_back(&record);
  }
  size_t position = 0;
  for (const auto& [name, records] : by_file) {
    if (position++ % stride != first) continue;
    const SafetensorsFile file(locate(folder, name));
    for (const Record* record : records) check_holds(file, *record);
  }
}

}  // namespace headrace::checkpoint
