// Trains a byte-level GPT on text files, pipelined over the cores, and prints a sample.
//
//     train_gpt [--seconds N] FILE...
//
// The model is plain torch::nn. Only `train` knows about Headrace.

#include <torch/nn/module.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>
#include <torch/optim/adamw.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <clocale>
#include <cstdlib>
#include <cstring>
#include <cwchar>
#include <cwctype>
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <iterator>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "headrace/headrace.h"

namespace {

namespace nn = torch::nn;

constexpr int64_t kVocabulary = 256;
constexpr int64_t kContext = 32;
constexpr int64_t kWidth = 128;
constexpr int64_t kHeads = 4;
constexpr int kDepth = 4;
constexpr int64_t kBatch = 32;
constexpr double kLearningRate = 3e-3;

struct Block : nn::Module {
  at::Tensor forward(at::Tensor x) {
    const auto heads = qkv(norm1(x)).unflatten(-1, {3, kHeads, -1}).permute({2, 0, 3, 1, 4});
    const auto mixed = at::scaled_dot_product_attention(heads[0], heads[1], heads[2], {},
                                                        /*dropout_p=*/0.0, /*is_causal=*/true);
    x = x + out(mixed.transpose(1, 2).flatten(2));
    return x + down(at::gelu(up(norm2(x)), "tanh"));
  }

  nn::LayerNorm norm1 = register_module("norm1", nn::LayerNorm(nn::LayerNormOptions({kWidth})));
  nn::Linear qkv = register_module("qkv", nn::Linear(kWidth, 3 * kWidth));
  nn::Linear out = register_module("out", nn::Linear(kWidth, kWidth));
  nn::LayerNorm norm2 = register_module("norm2", nn::LayerNorm(nn::LayerNormOptions({kWidth})));
  nn::Linear up = register_module("up", nn::Linear(kWidth, 4 * kWidth));
  nn::Linear down = register_module("down", nn::Linear(4 * kWidth, kWidth));
};

struct Gpt : nn::Module {
  Gpt() {
    for (int i = 0; i < kDepth; ++i) {
      blocks.push_back(register_module("block" + std::to_string(i), std::make_shared<Block>()));
    }
    embedding->weight.detach().normal_(0.0, 0.1);
    positions.detach().normal_(0.0, 0.1);
  }

  at::Tensor forward(const at::Tensor& bytes) {
    at::Tensor x = embedding(bytes) + positions.narrow(0, 0, bytes.size(1));
    for (const auto& block : blocks) x = block->forward(x);
    return at::linear(norm(x), embedding->weight);  // The first and last stages share this weight.
  }

  nn::Embedding embedding = register_module("embedding", nn::Embedding(kVocabulary, kWidth));
  at::Tensor positions = register_parameter("positions", torch::empty({kContext, kWidth}));
  std::vector<std::shared_ptr<Block>> blocks;
  nn::LayerNorm norm = register_module("norm", nn::LayerNorm(nn::LayerNormOptions({kWidth})));
};

at::Tensor next_byte_loss(const at::Tensor& logits, const at::Tensor& target) {
  return at::cross_entropy_loss(logits.flatten(0, 1), target.flatten());
}

/// Random stretches of the text, and the same stretches one byte later.
std::pair<at::Tensor, at::Tensor> draw_batch(const at::Tensor& text) {
  const auto starts = at::randint(text.numel() - kContext, {kBatch, 1}, at::kLong);
  const auto places = starts + at::arange(kContext);
  return {text.take(places).to(at::kLong), text.take(places + 1).to(at::kLong)};
}

/// Keeps the time, and prints a line for the first step and then for each tenth of the run.
class Progress {
 public:
  explicit Progress(double seconds) : seconds_(seconds) {}

  double fraction() const { return elapsed() / seconds_; }
  int steps() const { return steps_; }

  void record(double loss) {
    ++steps_;
    losses_.push_back(loss);
    const double now = elapsed();
    if (steps_ > 1 && now < std::min(printed_at_ + seconds_ / 10, seconds_)) return;
    const auto tokens = static_cast<double>(losses_.size() * kBatch * kContext);
    std::cout << std::fixed << std::setprecision(1) << std::setw(5) << now << " s   step "
              << std::setw(4) << steps_ << "   loss " << std::setprecision(3)
              << at::tensor(losses_).mean().item<double>() << std::setprecision(0) << std::setw(9)
              << tokens / (now - printed_at_) << " tokens/s\n";
    losses_.clear();
    printed_at_ = now;
  }

 private:
  using Clock = std::chrono::steady_clock;
  double elapsed() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

  double seconds_;
  Clock::time_point start_ = Clock::now();
  double printed_at_ = 0;
  int steps_ = 0;
  std::vector<double> losses_;
};

void train(const std::shared_ptr<Gpt>& model, const at::Tensor& text, double seconds) {
  const int ranks = std::min(at::get_num_threads(), kDepth);
  headrace::Pipeline pipe(model, next_byte_loss, {.ranks = ranks, .microbatches = 8});
  const auto [first_x, first_y] = draw_batch(text);
  pipe.prepare({first_x}, first_y);
  std::cout << pipe.plan() << '\n';

  torch::optim::AdamW optimizer(model->parameters(), torch::optim::AdamWOptions().betas({.9, .95}));
  for (Progress progress(seconds); progress.fraction() < 1;) {
    const double warm_up = std::min(1.0, (progress.steps() + 1) / 30.0);
    optimizer.param_groups()[0].options().set_lr(kLearningRate * warm_up *
                                                 (1 - 0.9 * progress.fraction()));
    const auto [x, y] = draw_batch(text);
    optimizer.zero_grad();
    const at::Tensor loss = pipe.step({x}, y);
    optimizer.step();
    progress.record(loss.item<double>());
  }
}

/// Continues the start of the text. The pipeline trained the model's own parameters.
std::string sample(Gpt& model, const at::Tensor& text) {
  const torch::NoGradGuard no_grad;
  at::Tensor context = text.slice(0, 0, kContext).to(at::kLong);
  std::string written;
  while (written.size() < 400) {
    const auto logits = model.forward(context.unsqueeze(0))[0][-1];
    const auto next = at::multinomial(at::softmax(logits / 0.7, 0), 1);
    context = at::cat({context.slice(0, 1), next});
    written += static_cast<char>(next.item<int64_t>());
  }
  return written;
}

/// The model can write any bytes. Control codes and broken characters become question marks.
std::string printable(std::string_view bytes) {
  std::string shown;
  while (!bytes.empty()) {
    std::mbstate_t state{};
    wchar_t character = 0;  // Stays zero, which is not printable, unless the bytes decode.
    const size_t size = std::mbrtowc(&character, bytes.data(), bytes.size(), &state);
    const bool safe = character == '\n' || character == '\t' || std::iswprint(character) != 0;
    shown += safe ? bytes.substr(0, size) : "?";
    bytes.remove_prefix(safe ? size : 1);
  }
  return shown;
}

std::string read_file(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("cannot read \"" + path + "\": " + std::strerror(errno));
  if (std::filesystem::is_directory(path)) {
    throw std::runtime_error("\"" + path + "\" is a directory. Name a text file.");
  }
  std::string bytes(std::istreambuf_iterator<char>(file), {});
  if (bytes.empty()) throw std::runtime_error("\"" + path + "\" is empty.");
  return bytes;
}

at::Tensor read_text(std::span<const std::string> paths) {
  std::string bytes;
  for (const std::string& path : paths) bytes += read_file(path);
  if (std::ssize(bytes) <= kContext) {
    throw std::runtime_error("the text is too short: training needs at least " +
                             std::to_string(kContext + 1) + " bytes, and it has " +
                             std::to_string(bytes.size()) + ".");
  }
  return at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte).clone();
}

double parse_seconds(const std::string& word) {
  char* end = nullptr;
  const double seconds = std::strtod(word.c_str(), &end);
  if (*end == '\0' && seconds > 0) return seconds;
  throw std::runtime_error("--seconds takes a positive number, not \"" + word + "\".");
}

void run(std::span<const std::string> arguments) {
  double seconds = 45;
  if (arguments.size() >= 2 && arguments[0] == "--seconds") {
    seconds = parse_seconds(arguments[1]);
    arguments = arguments.subspan(2);
  }
  if (arguments.empty() || arguments[0].starts_with("--")) {
    throw std::runtime_error("usage: train_gpt [--seconds N] FILE...");
  }
  const at::Tensor text = read_text(arguments);

  torch::manual_seed(0);
  const auto model = std::make_shared<Gpt>();
  std::cout << "Training a GPT of " << kDepth << " blocks on " << text.numel() << " bytes for "
            << seconds << " s.\n\n";
  train(model, text, seconds);
  std::cout << "\nSample:\n" << printable(sample(*model, text)) << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  std::setlocale(LC_CTYPE, "");
  std::cout << std::unitbuf;
  try {
    run(std::vector<std::string>(argv + 1, argv + argc));
  } catch (const std::exception& error) {
    std::cerr << "train_gpt: " << error.what() << '\n';
    return 1;
  }
}
