// Trains a byte-level GPT on text files, pipelined over the cores or over the processes of a
// launcher, and prints a sample. With a checkpoint, it resumes where it was stopped.
//
//     [mpirun -n 2] train_gpt [--seconds N | --steps N] [--checkpoint FOLDER] FILE...
//
// The model is plain torch::nn, and knows nothing of Headrace.

#include <getopt.h>
#include <torch/nn/module.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>
#include <torch/optim/adamw.h>

#include <algorithm>
#include <array>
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
#include <optional>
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
constexpr int64_t kStepsPerSave = 20;

struct Options {
  double seconds = 45;
  std::optional<double> steps;  // in place of the seconds
  std::optional<std::filesystem::path> checkpoint;
  std::vector<std::string> files;
};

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
  Progress(const Options& options, int64_t steps) : options_(options) { advance(steps); }

  double fraction() const { return fraction_; }

  void record(int64_t steps, double loss) {
    advance(steps);
    losses_.push_back(loss);
    if (fraction_ < std::min(next_line_, 1.0)) return;
    const double now = elapsed();
    const auto tokens = static_cast<double>(losses_.size() * kBatch * kContext);
    std::cout << std::fixed << std::setprecision(1) << std::setw(5) << now << " s   step "
              << std::setw(4) << steps << "   loss " << std::setprecision(3)
              << at::tensor(losses_).mean().item<double>() << std::setprecision(0) << std::setw(9)
              << tokens / (now - printed_at_) << " tokens/s\n";
    losses_.clear();
    printed_at_ = now;
    next_line_ = fraction_ + 0.1;
  }

 private:
  using Clock = std::chrono::steady_clock;
  double elapsed() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

  // All processes must stop together and use one learning rate, so they go by the first's clock.
  void advance(int64_t steps) {
    fraction_ = options_.steps ? static_cast<double>(steps) / *options_.steps
                               : elapsed() / options_.seconds;
    if (const auto world = headrace::Group::world()) {
      fraction_ = world->broadcast(at::tensor(fraction_)).item<double>();
    }
  }

  const Options& options_;
  Clock::time_point start_ = Clock::now();
  double fraction_ = 0;
  double next_line_ = 0;
  double printed_at_ = 0;
  std::vector<double> losses_;
};

void train(headrace::Pipeline& pipe, const at::Tensor& text, const Options& options) {
  const auto [first_x, first_y] = draw_batch(text);
  pipe.prepare({first_x}, first_y);
  std::cout << pipe.plan() << '\n';

  torch::optim::AdamW optimizer(pipe.parameters(), torch::optim::AdamWOptions().betas({.9, .95}));
  if (options.checkpoint && headrace::is_checkpoint(*options.checkpoint)) {
    std::cout << "Resuming after " << pipe.load(*options.checkpoint, optimizer) << " steps.\n";
  }
  for (Progress progress(options, pipe.steps()); progress.fraction() < 1;) {
    const double warm_up = std::min(1.0, static_cast<double>(pipe.steps() + 1) / 30);
    optimizer.param_groups()[0].options().set_lr(kLearningRate * warm_up *
                                                 (1 - 0.9 * progress.fraction()));
    const auto [x, y] = draw_batch(text);
    optimizer.zero_grad();
    const at::Tensor loss = pipe.step({x}, y);
    optimizer.step();
    progress.record(pipe.steps(), loss.item<double>());
    if (options.checkpoint && (pipe.steps() % kStepsPerSave == 0 || progress.fraction() >= 1)) {
      pipe.save(*options.checkpoint, optimizer);
    }
  }
}

/// Continues the start of the text.
std::string sample(headrace::Pipeline& pipe, const at::Tensor& text) {
  const torch::NoGradGuard no_grad;
  at::Tensor context = text.slice(0, 0, kContext).to(at::kLong);
  std::string written;
  while (written.size() < 400) {
    const auto logits = pipe(context.unsqueeze(0))[0][-1];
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

double parse_amount(const std::string& flag, const std::string& word) {
  char* end = nullptr;
  const double amount = std::strtod(word.c_str(), &end);
  if (*end == '\0' && amount > 0) return amount;
  throw std::runtime_error(flag + " takes a positive number, not \"" + word + "\".");
}

Options parse_options(int argc, char** argv) {
  const std::array<option, 4> flags{{{"seconds", required_argument, nullptr, 's'},
                                     {"steps", required_argument, nullptr, 'n'},
                                     {"checkpoint", required_argument, nullptr, 'c'},
                                     {}}};
  Options options;
  int flag = 0;
  while ((flag = getopt_long(argc, argv, "", flags.data(), nullptr)) != -1 && flag != '?') {
    if (flag == 's') options.seconds = parse_amount("--seconds", optarg);
    if (flag == 'n') options.steps = parse_amount("--steps", optarg);
    if (flag == 'c') options.checkpoint = optarg;
  }
  if (flag == '?' || optind == argc) {
    throw std::runtime_error(
        "usage: train_gpt [--seconds N | --steps N] [--checkpoint FOLDER] FILE...");
  }
  options.files.assign(argv + optind, argv + argc);
  return options;
}

void run(const Options& options) {
  const at::Tensor text = read_text(options.files);
  const std::optional<headrace::Group> world = headrace::Group::world();
  if (world && world->rank() > 0) std::cout.setstate(std::ios::failbit);

  torch::manual_seed(0);  // so that all processes draw the same batches
  headrace::PipelineOptions layout{.microbatches = 8};
  if (!world) layout.ranks = std::min(at::get_num_threads(), kDepth);
  headrace::Pipeline pipe(std::make_shared<Gpt>(), next_byte_loss, layout);
  std::cout << "Training a GPT of " << kDepth << " blocks on " << text.numel() << " bytes for "
            << options.steps.value_or(options.seconds) << (options.steps ? " steps" : " s")
            << ".\n\n";
  train(pipe, text, options);
  std::cout << "\nSample:\n" << printable(sample(pipe, text)) << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  std::setlocale(LC_CTYPE, "");
  std::cout << std::unitbuf;
  try {
    run(parse_options(argc, argv));
  } catch (const std::exception& error) {
    std::cerr << "train_gpt: " << error.what() << '\n';
    return 1;
  }
}
