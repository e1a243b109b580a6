#include "headrace/checkpoint/stored.h"

#include <vector>

#include "headrace/checkpoint/folder.h"

namespace headrace::checkpoint {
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

void Stored::check_headers(size_t first, size_t stride) const {
  std::map<std::string, std::vector<const Record*>> by_file;
  for (const Records* records : {&index.model, &index.training}) {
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
