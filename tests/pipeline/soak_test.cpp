// Long runs in which half the steps fail, in any pass, stage and micro-batch.
#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>
#include <gmock/gmock.h>
#include <malloc.h>
#include <torch/autograd.h>
#include <torch/nn.h>

#include <barrier>
#include <cstdlib>
#include <random>

#include "headrace/headrace.h"
#include "tests/support/compare.h"

// A sanitizer that replaces malloc defines it.
// NOLINTNEXTLINE(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" [[gnu::weak]] size_t __sanitizer_get_current_allocated_bytes();

namespace headrace::testing::soak {
namespace {

namespace nn = torch::nn;
using at::Tensor;
using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;

constexpr int64_t kStages = 4;
constexpr int64_t kMicrobatches = 3;
constexpr int64_t kRowsEach = 4;
constexpr int64_t kRows = kMicrobatches * kRowsEach;
constexpr int64_t kWidth = 6;
constexpr int64_t kOutOfRange = 100;
constexpr double kTolerance = 1e-9;
// Bytes. A pointer kept for each step of a long run would come to more.
constexpr int64_t kMostGrowth = 4096;

enum class Place : uint8_t { forward, input_gradient, weight_gradient, loss };

/// The tensor's own rows if `offset` is zero, and else an index out of range.
Tensor looked_up(const Tensor& tensor, const Tensor& offset) {
  return tensor.index_select(0, at::arange(tensor.size(0)) + offset);
}

struct LookUpGradient : torch::autograd::Function<LookUpGradient> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& tensor,
                        const Tensor& offset) {
    context->save_for_backward({offset});
    return tensor.clone();
  }
  static std::vector<Tensor> backward(torch::autograd::AutogradContext* context,
                                      const std::vector<Tensor>& gradients) {
    return {looked_up(gradients[0], context->get_saved_variables()[0]), Tensor()};
  }
};

/// Activations, and offsets by row, stage and place. The failures are thus in the data, and a
/// compiled stage meets them as an eager one does.
using Flow = std::tuple<Tensor, Tensor>;

struct Stage : nn::Module {
  explicit Stage(int64_t index) : index(index) {}

  Flow forward(const Flow& flow) {
    const auto& [x, offsets] = flow;
    const Tensor own = offsets.select(1, index).sum(0);
    const auto offset = [&](Place place) { return own[static_cast<int64_t>(place)]; };
    // A compiled stage begins where it first reads a parameter.
    const Tensor weight = LookUpGradient::apply(linear->weight, offset(Place::weight_gradient));
    const Tensor input = LookUpGradient::apply(x, offset(Place::input_gradient));
    const Tensor y = looked_up(at::linear(input, weight, linear->bias), offset(Place::forward));
    return {x + norm(y.tanh()), offsets};
  }

  int64_t index;
  nn::Linear linear = register_module("linear", nn::Linear(kWidth, kWidth));
  nn::BatchNorm1d norm = register_module("norm", nn::BatchNorm1d(kWidth));
};

struct Entrance : nn::Module {
  Flow forward(const Tensor& x, const Tensor& offsets) { return {linear(x), offsets}; }

  nn::Linear linear = register_module("linear", nn::Linear(kWidth, kWidth));
};

struct Exit : nn::Module {
  // NOLINTNEXTLINE(*-function-const): nn::Sequential takes no const one
  Tensor forward(const Flow& flow) { return at::linear(std::get<0>(flow), weight); }

  Tensor weight;
};

/// Its first and last layers are tied.
nn::Sequential make_model() {
  torch::manual_seed(0);
  const auto entrance = std::make_shared<Entrance>();
  const auto exit = std::make_shared<Exit>();
  exit->weight = exit->register_parameter("weight", entrance->linear->weight);
  nn::Sequential model(entrance);
  for (int64_t stage = 0; stage < kStages; ++stage) model->push_back(Stage(stage));
  model->push_back(exit);
  model->to(at::kDouble);
  return model;
}

Tensor class_loss(const Tensor& logits, const Tensor& target) {
  return at::cross_entropy_loss(logits, target);
}

struct Batch {
  Tensor x;
  Tensor offsets;
  Tensor target;
};

struct Fault {
  Place place;
  int64_t stage;
  int64_t row;
  int64_t replica;

  void put_in(const Batch& batch) const {
    if (place == Place::loss) {
      batch.target[row] = kOutOfRange;
    } else {
      batch.offsets[row][stage][static_cast<int64_t>(place)] = kOutOfRange;
    }
  }

  [[nodiscard]] std::string pattern() const {
    const bool is_forward = place == Place::forward || place == Place::loss;
    return concat(is_forward ? "forward" : "backward", " pass of stage ",
                  place == Place::loss ? kStages - 1 : stage, "( on rank .)?, micro-batch ",
                  row / kRowsEach);
  }
};

Snapshot state_of(const nn::Module& model) {
  Snapshot state = gradients_of(model);
  for (const auto& item : model.named_buffers()) state[item.key()] = item->clone();
  return state;
}

struct Twins {
  nn::Sequential plain = make_model();
  nn::Sequential model = make_model();
};

/// One rank's pipeline beside a plain model. All ranks draw the same batches and faults.
class Soak {
 public:
  Soak(Twins twins, PipelineOptions options)
      : plain_(std::move(twins.plain)),
        model_(std::move(twins.model)),
        replica_(options.mesh ? (*options.mesh)["dp"].group().rank() : 0),
        replicas_(options.mesh ? (*options.mesh)["dp"].group().size() : 1),
        pipe_(model_, class_loss, with_stages(std::move(options))) {}

  /// Ends with a good step and no gradients, so that the same is allocated after each call.
  void run(int steps) {
    for (int step = 1; step <= steps; ++step) {
      if (::testing::Test::HasFailure()) fail("The soak stops at its first wrong step.");
      SCOPED_TRACE(concat("after ", pipe_.steps(), " good steps"));
      if (step < steps && draw(2) == 0) {
        fail_step();
        continue;
      }
      take_step();
      if (step == steps || draw(3) == 0) descend();
    }
  }

 private:
  static PipelineOptions with_stages(PipelineOptions options) {
    options.microbatches = kMicrobatches;
    options.per_microbatch = true;  // so that a fault belongs to one micro-batch
    options.split = {"2", "3", "4"};
    return options;
  }

  int64_t draw(int64_t choices) { return static_cast<int64_t>(dice_() % choices); }

  Batch draw_batch() {
    return {.x = at::randn({kRows, kWidth}, generator_, at::kDouble),
            .offsets = at::zeros({kRows, kStages, static_cast<int64_t>(Place::loss)}, at::kLong),
            .target = at::randint(kWidth, {kRows}, generator_, at::kLong)};
  }

  Fault draw_fault() {
    return {.place = static_cast<Place>(draw(static_cast<int64_t>(Place::loss) + 1)),
            .stage = draw(kStages),
            .row = draw(kRows),
            .replica = draw(replicas_)};
  }

  /// With one fault, or with several that race each other.
  void fail_step() {
    const Batch batch = draw_batch();
    std::vector<std::string> patterns;
    for (int64_t left = draw(4) == 0 ? 3 : 1; left > 0; --left) {
      const Fault fault = draw_fault();
      if (fault.replica == replica_) fault.put_in(batch);
      patterns.push_back(fault.pattern());
    }
    const Snapshot before = state_of(*model_);
    EXPECT_THAT(error_of(batch), AllOf(HasSubstr("out of "), ContainsRegex(join(patterns, "|"))));
    expect_same(state_of(*model_), before, 0);
  }

  std::string error_of(const Batch& batch) {
    try {
      pipe_.step({batch.x, batch.offsets}, batch.target);
    } catch (const c10::Error& error) {
      return error.what_without_backtrace();  // naming the frames takes longer than many steps
    } catch (const RankError& error) {
      return error.what();
    }
    return "no error";
  }

  void take_step() {
    const Batch batch = draw_batch();
    const Tensor expected = plain_step(batch);
    EXPECT_TRUE(is_close(pipe_.step({batch.x, batch.offsets}, batch.target), expected, kTolerance));
    const auto parameters = plain_->named_parameters();
    for (const auto& [name, parameter] : pipe_.named_parameters()) {
      EXPECT_TRUE(is_close(parameter.grad(), parameters[name].grad(), kTolerance)) << name;
    }
    const auto buffers = plain_->named_buffers();
    for (const auto& item : model_->named_buffers()) {
      EXPECT_TRUE(is_close(item.value(), buffers[item.key()], kTolerance)) << item.key();
    }
  }

  /// BatchNorm sees one micro-batch at a time.
  Tensor plain_step(const Batch& batch) {
    std::vector<Tensor> logits;
    for (const Tensor& x : batch.x.chunk(kMicrobatches)) {
      logits.push_back(plain_->forward(x, batch.offsets));
    }
    const Tensor loss = class_loss(at::cat(logits), batch.target);
    loss.backward();
    return loss.detach();
  }

  /// Both follow the plain gradients, so that rounding cannot drive them apart.
  void descend() {
    const auto parameters = plain_->named_parameters();
    for (const auto& [name, parameter] : pipe_.named_parameters()) {
      parameter.detach().sub_(parameters[name].grad(), kRate);
    }
    for (const auto& item : parameters) {
      const Tensor gradient = std::exchange(item->mutable_grad(), Tensor());
      if (gradient.defined()) item->detach().sub_(gradient, kRate);  // the tied one comes twice
    }
    model_->zero_grad();
  }

  static constexpr double kRate = 0.01;

  nn::Sequential plain_;
  nn::Sequential model_;
  int64_t replica_;
  int64_t replicas_;
  Pipeline pipe_;
  std::mt19937 dice_{0};  // NOLINT(bugprone-random-generator-seed): the same on every rank and run
  at::Generator generator_ = at::detail::createCPUGenerator(0);
};

bool is_sanitized() { return __sanitizer_get_current_allocated_bytes != nullptr; }

int64_t heap_bytes() {
  if (is_sanitized()) return static_cast<int64_t>(__sanitizer_get_current_allocated_bytes());
  const struct mallinfo2 heap = mallinfo2();
  return static_cast<int64_t>(heap.uordblks + heap.hblkhd);
}

void expect_flat(int64_t early, int64_t late) {
  const char* tunables = std::getenv("GLIBC_TUNABLES");
  if (!is_sanitized() && !::testing::Value(tunables, HasSubstr("tcache_count=0"))) {
    GTEST_SKIP() << "glibc counts its threads' caches as in use. To check the memory too, set "
                    "GLIBC_TUNABLES=glibc.malloc.tcache_count=0, as ctest does.";
  }
  EXPECT_LT(late - early, kMostGrowth);
}

class Soaking : public ::testing::TestWithParam<bool> {
 protected:
  // On tensors this small, ATen's threads would only spin against the ranks.
  void SetUp() override { at::set_num_threads(1); }
  void TearDown() override { at::set_num_threads(threads_); }

 private:
  int threads_ = at::get_num_threads();
};

TEST_P(Soaking, ThreadsStayRightAndDoNotGrow) {
  Soak soak({}, {.ranks = 4, .schedule = "zb-h1", .compile = GetParam()});
  soak.run(100);
  const int64_t early = heap_bytes();
  soak.run(900);
  expect_flat(early, heap_bytes());
}

TEST_P(Soaking, ReplicatedRanksStayRightAndDoNotGrow) {
  const std::array<Twins, 4> twins;
  std::vector<int64_t> heap;
  std::barrier measure(twins.size(), [&]() noexcept { heap.push_back(heap_bytes()); });
  spawn(twins.size(), [&](int rank) {
    auto leave = c10::make_scope_exit([&] { measure.arrive_and_drop(); });
    Soak soak(twins.at(rank), {.mesh = Mesh({2, 2}, {"pp", "dp"}),
                               .schedule = "zb-v",
                               .compile = GetParam(),
                               .checkpoint = "except_last"});
    for (const int steps : {50, 100}) {
      soak.run(steps);
      measure.arrive_and_wait();
    }
    leave.release();
  });
  expect_flat(heap.at(0), heap.at(1));
}

INSTANTIATE_TEST_SUITE_P(CompiledAndEager, Soaking, ::testing::Bool());

}  // namespace
}  // namespace headrace::testing::soak
