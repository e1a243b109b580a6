#include "headrace/runtime/facts.h"

#include <algorithm>
#include <array>
#include <functional>
#include <string_view>

#include "headrace/base/text.h"
#include "headrace/dispatch/interceptor.h"
#include "headrace/dispatch/random.h"
#include "headrace/dispatch/tensor_type.h"

namespace headrace::runtime {
namespace {

using About = Fact::About;

struct Wording {
  std::string_view about;
  std::string_view remedy;
};

constexpr std::array<Wording, 7> kWordings{{
    {"what to do", "Make the same calls in the same order on every rank."},
    {"the options", "Make the pipeline with the same options on every rank."},
    {"the model",
     "Build the same model on every rank, call train() and eval() on all, and freeze the same "
     "parameters."},
    {"the batch",
     "Pass the same arguments on every rank of a pipeline. To give ranks rows of their own, use a "
     "mesh with a \"dp\" axis."},
    {"what the model computes",
     "Give the model the same flags, numbers and other arguments on every rank, and do not let it "
     "branch on the rank or on Python's own random numbers."},
    {"the batch that their rows make up",
     "Pass the same kinds of argument on every replica, and let the model take the same path on "
     "all, or pass per_microbatch=True."},
    {"the collectives that the shards of a stage run",
     "Shard the model with the same plan on every rank."},
}};

// Made for each parameter in each step, and so without a stream.
std::string list_of(c10::IntArrayRef numbers) {
  std::string text;
  for (const int64_t number : numbers) text += (text.empty() ? "" : ", ") + std::to_string(number);
  return '[' + text + ']';
}

std::string_view value_in(const Facts& facts, const std::string& subject) {
  const auto found = std::ranges::find(facts, subject, &Fact::subject);
  return found != facts.end() ? std::string_view(found->value) : "missing";
}

}  // namespace

std::string checksum(std::string_view bytes) {
  return std::to_string(std::hash<std::string_view>()(bytes));
}

std::string kind_of(const at::Tensor& tensor) {
  std::string text = c10::toString(tensor.scalar_type());
  if (tensor.is_nested()) return text;
  text += list_of(tensor.sizes());
  if (dispatch::is_plain(tensor) && !tensor.is_contiguous()) {
    text += " with strides " + list_of(tensor.strides());
  }
  return tensor.requires_grad() ? text + " that requires grad" : text;
}

std::string checksum_of(const at::Tensor& tensor, int64_t elements) {
  if (!dispatch::is_plain(tensor) || tensor.is_meta() || tensor.numel() == 0) return "none";
  const dispatch::Bypass bypass;
  // Odd, so as not to stay in one column.
  const int64_t step = elements == 0 ? 1 : (2 * (tensor.numel() / (2 * elements))) + 1;
  const at::Tensor sample = tensor.reshape(-1).slice(0, 0, tensor.numel(), step).cpu().contiguous();
  return checksum({static_cast<const char*>(sample.const_data_ptr()), sample.nbytes()});
}

Fact fact_of(const graph::NamedTensor& state) {
  return {.about = About::model, .subject = '"' + state.name + '"', .value = kind_of(state.tensor)};
}

std::string digest_of(const Facts& facts) {
  uint64_t digest = 0;
  for (const Fact& fact : facts) {
    digest = dispatch::mix_seed(digest, std::hash<std::string>()(fact.subject));
    digest = dispatch::mix_seed(digest, std::hash<std::string>()(fact.value));
  }
  return {reinterpret_cast<const char*>(&digest), sizeof digest};
}

std::string word_difference(int rank, const Facts& facts, int other_rank, const Facts& others) {
  const auto is_same = [](const Fact& left, const Fact& right) {
    return left.subject == right.subject && left.value == right.value;
  };
  const auto [own, other] = std::ranges::mismatch(facts, others, is_same);
  const bool is_own =
      other == others.end() || (own != facts.end() && value_in(others, own->subject) != own->value);
  const Fact& fact = is_own ? *own : *other;
  const Wording& wording = kWordings.at(static_cast<size_t>(fact.about));
  const std::string_view one = value_in(facts, fact.subject);
  const std::string_view another = value_in(others, fact.subject);
  return concat("the ranks disagree about ", wording.about, ". On rank ", rank, ", ", fact.subject,
                " is ", one, ", but on rank ", other_rank, " it is ",
                one == another ? "in another place" : another, ".\n", wording.remedy);
}

}  // namespace headrace::runtime
