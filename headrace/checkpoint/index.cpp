#include "headrace/checkpoint/index.h"

#include "headrace/checkpoint/crc32.h"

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

}  // namespace headrace::checkpoint
