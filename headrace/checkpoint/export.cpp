#include "headrace/checkpoint/export.h"

#include <iomanip>
#include <regex>
#include <utility>

#include "headrace/checkpoint/folder.h"
#include "headrace/schedule/user_file.h"

namespace headrace::checkpoint {
namespace {

std::string shard_name(size_t shard, size_t count) {
  if (count == 1) return kHubFile;
  return concat("model-", std::setfill('0'), std::setw(5), shard + 1, "-of-", std::setw(5), count,
                ".safetensors");
}

// With that ending.
std::vector<std::filesystem::path> exported_files(const std::filesystem::path& folder,
                                                  const std::string& ending) {
  const std::regex pattern(R"(model(-\d{5}-of-\d{5})?\.safetensors)" + ending);
  std::vector<std::filesystem::path> found;
  std::error_code missing;
  for (const auto& entry : std::filesystem::directory_iterator(folder, missing)) {
    if (std::regex_match(entry.path().filename().string(), pattern)) found.push_back(entry.path());
  }
  return found;
}

}  // namespace

std::string hub_index(const std::map<std::string, std::string>& files, int64_t bytes) {
  return Json{{"metadata", {{"total_size", bytes}}}, {"weight_map", files}}.dump(2) + '\n';
}

ExportWriter::ExportWriter(std::string caller, std::filesystem::path folder,
                           const NamedTensors& outline, int64_t shard_bytes)
    : caller_(std::move(caller)), folder_(std::move(folder)) {
  on_behalf_of(caller_, [&] {
    if (folder_.empty()) refuse("the path is empty. Name a folder.");
    if (std::filesystem::exists(folder_ / kIndexName))
      refuse(folder_, " holds a checkpoint. Export to a folder of its own.");
    std::vector<std::map<std::string, at::Tensor>> shards(1);
    int64_t filled = 0;
    for (const auto& [name, tensor] : outline) {
      if (!unwritten_.emplace(name, StoredType::of(tensor, name)).second)
        refuse("two tensors are named \"", name, "\".");
      const auto bytes = static_cast<int64_t>(tensor.nbytes());
      if (filled > 0 && filled + bytes > shard_bytes) {
        shards.emplace_back();
        filled = 0;
      }
      shards.back()[name] = tensor;
      filled += bytes;
      bytes_ += bytes;
    }
    std::filesystem::create_directories(folder_);
    discard();
    for (size_t i = 0; i < shards.size(); ++i) {
      const std::string file = shard_name(i, shards.size());
      writers_.try_emplace(file, folder_ / (file + kPending), shards[i]);
      for (const auto& [name, tensor] : shards[i]) files_[name] = file;
    }
  });
}

ExportWriter::~ExportWriter() {
  try {
    discard();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next export removes them
  }
}

void ExportWriter::discard() const {
  std::error_code ignored;
  for (const auto& file : exported_files(folder_, kPending)) std::filesystem::remove(file, ignored);
}

void ExportWriter::write(const std::string& name, const at::Tensor& tensor) {
  on_behalf_of(caller_, [&] {
    const auto expected = unwritten_.extract(name);
    if (expected.empty() || expected.mapped() != StoredType::of(tensor, name))
      refuse('"', name, "\" is not among the tensors that are still to be written.");
    writers_.at(files_.at(name)).write(name, tensor);
  });
}

// Shards are found only by their index, which goes first and comes back last.
void ExportWriter::commit() {
  on_behalf_of(caller_, [&] {
    if (!unwritten_.empty()) refuse('"', unwritten_.begin()->first, "\" has not been written.");
    for (const auto& [file, writer] : writers_) writer.sync();
    std::filesystem::remove(folder_ / kHubIndex);
    for (const auto& file : exported_files(folder_, "")) {
      if (file.filename() != kHubFile || writers_.size() > 1) std::filesystem::remove(file);
    }
    for (const auto& [file, writer] : writers_)
      std::filesystem::rename(folder_ / (file + kPending), folder_ / file);
    if (writers_.size() > 1)
      schedule::write_user_file(caller_, folder_ / kHubIndex, hub_index(files_, bytes_));
    File::open_folder(folder_).sync();
  });
}

}  // namespace headrace::checkpoint
