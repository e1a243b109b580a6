// A file is the size of its header in 8 bytes, the header in JSON, and the tensors' bytes.
#include "headrace/checkpoint/safetensors.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/util/safe_numerics.h>

#include <algorithm>
#include <array>
#include <bit>

#include "headrace/base/interrupt.h"
#include "headrace/checkpoint/file.h"
#include "headrace/checkpoint/json.h"

namespace headrace::checkpoint {
namespace {

static_assert(std::endian::native == std::endian::little, "as the format is");

using Slot = SafetensorsFile::Slot;
using Dtype = std::pair<std::string_view, c10::ScalarType>;

constexpr auto kDtypes = std::to_array<Dtype>({
    {"BOOL", c10::kBool},
    {"U8", c10::kByte},
    {"I8", c10::kChar},
    {"U16", c10::kUInt16},
    {"I16", c10::kShort},
    {"U32", c10::kUInt32},
    {"I32", c10::kInt},
    {"U64", c10::kUInt64},
    {"I64", c10::kLong},
    {"F4", c10::kFloat4_e2m1fn_x2},
    {"F8_E4M3", c10::kFloat8_e4m3fn},
    {"F8_E4M3FNUZ", c10::kFloat8_e4m3fnuz},
    {"F8_E5M2", c10::kFloat8_e5m2},
    {"F8_E5M2FNUZ", c10::kFloat8_e5m2fnuz},
    {"F8_E8M0", c10::kFloat8_e8m0fnu},
    {"F16", c10::kHalf},
    {"BF16", c10::kBFloat16},
    {"F32", c10::kFloat},
    {"F64", c10::kDouble},
    {"C64", c10::kComplexFloat},
});
constexpr std::string_view kPairedDtype = "F4";
constexpr const char* kMetadata = "__metadata__";
constexpr int64_t kPrefixBytes = sizeof(uint64_t);

std::string_view bytes_of(const at::Tensor& contiguous) {
  return {static_cast<const char*>(contiguous.const_data_ptr()), contiguous.nbytes()};
}

// Copies share the `staging` bytes. With a block for each, the heap can grow by all of them.
at::Tensor as_stored(const at::Tensor& tensor, at::Tensor& staging) {
  // PyTorch's own zero tensors have a shape and no memory.
  if (tensor._is_zerotensor()) return at::zeros(tensor.sizes(), tensor.scalar_type());
  if (tensor.is_cpu() && tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg())
    return tensor;
  const auto bytes = static_cast<int64_t>(tensor.nbytes());
  if (!staging.defined() || staging.numel() < bytes) {
    staging.reset();
    staging = at::empty({bytes}, at::device(c10::kCPU).dtype(c10::kByte));
  }
  return at::empty({0}, tensor.options().device(c10::kCPU))
      .set_(staging.storage(), 0, tensor.sizes())
      .copy_(tensor.detach());
}

// The strides of an empty tensor must not overflow either.
bool has_bytes(const StoredType& type, int64_t bytes) {
  if (type.dtype == kPairedDtype && (type.shape.empty() || type.shape.back() % 2 != 0)) {
    return false;
  }
  auto product = static_cast<int64_t>(c10::elementSize(*type.scalar_type()));
  for (const int64_t size : type.sizes()) {
    if (c10::mul_overflows(product, std::max<int64_t>(size, 1), &product)) return false;
  }
  return bytes == (std::ranges::count(type.shape, 0) > 0 ? 0 : product);
}

Slot parse_slot(const File& file, const std::string& name, const Json& fields, int64_t start) {
  const StoredType type{.dtype = fields.at("dtype").get<std::string>(),
                        .shape = naturals(fields.at("shape"))};
  const std::vector<int64_t> range = naturals(fields.at("data_offsets"));
  if (range.size() != 2 || range[0] > range[1] ||
      (type.scalar_type() && !has_bytes(type, range[1] - range[0]))) {
    refuse_damaged(file.path(), '"', name, "\" is ", type, " but has the offsets ", join(range));
  }
  if (range[1] > std::numeric_limits<int64_t>::max() - start) {
    refuse_damaged(file.path(), '"', name, "\" ends beyond any file, at ", range[1]);
  }
  return {.type = type, .begin = start + range[0], .end = start + range[1]};
}

using NamedTensor = std::pair<std::string, at::Tensor>;

std::string header_for(const std::vector<NamedTensor>& tensors, const std::filesystem::path& path) {
  Json header = {{kMetadata, {{"format", "pt"}}}};
  size_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    if (name == kMetadata) refuse("safetensors reserves the name \"", name, "\". Rename it.");
    const StoredType type = StoredType::of(tensor, name);
    header[name] = {{"dtype", type.dtype},
                    {"shape", type.shape},
                    {"data_offsets", {offset, offset + tensor.nbytes()}}};
    offset += tensor.nbytes();
  }
  std::string text = header.dump();
  text.append((kPrefixBytes - text.size() % kPrefixBytes) % kPrefixBytes, ' ');
  if (text.size() > kMostJsonBytes) {
    refuse(path, " would have a header of ", text.size(), " bytes, and the limit is ",
           kMostJsonBytes, ". Save fewer tensors.");
  }
  const auto prefix = std::bit_cast<std::array<char, kPrefixBytes>>(uint64_t{text.size()});
  return std::string(prefix.begin(), prefix.end()) + text;
}

}  // namespace

StoredType StoredType::of(const at::Tensor& tensor, const std::string& name) {
  if (tensor.layout() != c10::kStrided || tensor.is_nested() ||
      tensor.key_set().has(c10::DispatchKey::Python)) {
    refuse('"', name, "\" is sparse, nested or of a subclass, which safetensors cannot hold. ",
           "Keep it as a plain dense tensor.");
  }
  const auto* found = std::ranges::find(kDtypes, tensor.scalar_type(), &Dtype::second);
  if (found == kDtypes.end() || (found->first == kPairedDtype && tensor.dim() == 0)) {
    refuse('"', name, "\" has the dtype ", tensor.scalar_type(),
           ", which safetensors cannot hold. Keep it in another.");
  }
  StoredType type{.dtype = std::string(found->first), .shape = tensor.sizes().vec()};
  if (type.dtype == kPairedDtype) type.shape.back() *= 2;
  return type;
}

std::optional<c10::ScalarType> StoredType::scalar_type() const {
  const auto* found = std::ranges::find(kDtypes, dtype, &Dtype::first);
  return found == kDtypes.end() ? std::nullopt : std::optional(found->second);
}

std::vector<int64_t> StoredType::sizes() const {
  std::vector<int64_t> sizes = shape;
  if (dtype == kPairedDtype && !sizes.empty()) sizes.back() /= 2;
  return sizes;
}

std::ostream& operator<<(std::ostream& out, const StoredType& type) {
  return out << type.dtype << " [" << join(type.shape) << ']';
}

SafetensorsWriter::SafetensorsWriter(const std::filesystem::path& path,
                                     const std::map<std::string, at::Tensor>& tensors)
    : file_(File::create(path)) {
  // The widest first, which aligns them all for readers that map the file.
  std::vector<NamedTensor> ordered(tensors.begin(), tensors.end());
  std::ranges::stable_sort(ordered, std::greater(),
                           [](const NamedTensor& each) { return each.second.itemsize(); });
  const std::string header = header_for(ordered, path);
  file_.write(0, header);
  int64_t offset = std::ssize(header);
  for (const auto& [name, tensor] : ordered) {
    offsets_[name] = offset;
    offset += static_cast<int64_t>(tensor.nbytes());
  }
}

uint32_t SafetensorsWriter::write(const std::string& name, const at::Tensor& tensor) {
  check_interrupt();
  const at::Tensor plain = as_stored(tensor, staging_);
  file_.write(offsets_.at(name), bytes_of(plain));
  return crc32(bytes_of(plain));
}

SafetensorsFile::SafetensorsFile(const std::filesystem::path& path) : file_(File::open(path)) {
  uint64_t header_bytes = 0;
  file_.read(0, kPrefixBytes, &header_bytes);
  if (header_bytes > kMostJsonBytes) {
    refuse(path, " is damaged or is no safetensors file: it claims ", header_bytes,
           " bytes of JSON, and the limit is ", kMostJsonBytes, ". Restore it from a copy, run ",
           "`git lfs pull` for a pointer, convert a pickle, or pass the folder of an index.");
  }
  const Json header = parse_json(read_json_text(file_, kPrefixBytes, header_bytes), path);
  const int64_t start = kPrefixBytes + static_cast<int64_t>(header_bytes);
  interpreting(path, [&] {
    for (const auto& [name, fields] : members(header)) {
      if (name != kMetadata) slots_[name] = parse_slot(file_, name, fields, start);
    }
  });
  check_coverage(start);
}

void SafetensorsFile::check_coverage(int64_t start) const {
  std::vector<std::pair<int64_t, int64_t>> ranges;
  ranges.reserve(slots_.size());
  for (const auto& [name, slot] : slots_) ranges.emplace_back(slot.begin, slot.end);
  std::ranges::sort(ranges);
  int64_t reached = start;
  for (const auto& [begin, end] : ranges) {
    if (begin != reached) refuse_damaged(path(), "its tensors overlap or part at byte ", reached);
    reached = end;
  }
  if (const int64_t size = file_.size(); size != reached) {
    refuse_damaged(path(), size < reached ? "it is cut short, at " : "it is too long, at ", size,
                   " bytes where its header describes ", reached);
  }
}

at::Tensor SafetensorsFile::read(const std::string& name, std::optional<uint32_t> expected) const {
  const Slot& slot = slots_.at(name);
  const std::optional<c10::ScalarType> dtype = slot.type.scalar_type();
  if (!dtype) refuse('"', name, "\" in ", path(), " is ", slot.type, ", which PyTorch lacks.");
  at::Tensor tensor = at::empty(slot.type.sizes(), at::device(c10::kCPU).dtype(dtype));
  file_.read(slot.begin, slot.end - slot.begin, tensor.mutable_data_ptr());
  if (expected) compare(name, crc32(bytes_of(tensor)), *expected);
  // A bool may be any byte in a file, but only 0 or 1 in memory.
  return dtype == c10::kBool ? tensor.view(c10::kByte).ne(0) : tensor;
}

uint32_t SafetensorsFile::checksum(const std::string& name) const {
  constexpr int64_t kBufferBytes = 1024 * 1024;
  const Slot& slot = slots_.at(name);
  std::string buffer;
  uint32_t sum = 0;
  for (int64_t offset = slot.begin; offset < slot.end; offset += kBufferBytes) {
    buffer.resize(std::min(kBufferBytes, slot.end - offset));
    file_.read(offset, std::ssize(buffer), buffer.data());
    sum = crc32(buffer, sum);
  }
  return sum;
}

void SafetensorsFile::verify(const std::string& name, uint32_t expected) const {
  check_interrupt();
  compare(name, checksum(name), expected);
}

void SafetensorsFile::compare(const std::string& name, uint32_t found, uint32_t expected) const {
  if (found == expected) return;
  refuse_damaged(path(), '"', name, "\" has the checksum ", found, " but was saved with ",
                 expected);
}

}  // namespace headrace::checkpoint
