// A toy serving loop. Each step embeds a batch of tokens, runs them through a mixture-of-experts
// layer, and adds the residual with a kernel of its own. It shows that a request's result has the
// same bits whichever batch it lands in.
//
// It runs on the host. For a GPU, give the views device pointers and a DeviceId, and pass a stream.
#include <isobit/kernel.h>
#include <isobit/system.h>

#include <algorithm>
#include <array>
#include <iostream>
#include <random>
#include <vector>

namespace {

using isobit::DType;
using isobit::Kernel;
using isobit::TensorView;

constexpr int64_t kVocabulary = 1000;
constexpr int64_t kHidden = 128;
constexpr int64_t kIntermediate = 64;
constexpr int64_t kExperts = 8;
constexpr int64_t kSlots = 2;
constexpr int64_t kMaxBatch = 64;

constexpr std::string_view kResidual = R"(
kernel add_residual<F>(update: F[dyn T, H], inout x: F[T, H]) {
  x[t, h] = F(x[t, h] + update[t, h])
})";

TensorView view(std::vector<float>& values, std::initializer_list<int64_t> shape) {
  return TensorView::compact(values.data(), DType::F32, shape);
}

TensorView view(std::vector<int32_t>& values, std::initializer_list<int64_t> shape) {
  return TensorView::compact(values.data(), DType::I32, shape);
}

class Model {
 public:
  // The first call of a shape compiles it, so do that before any request waits.
  Model() {
    for (int64_t batch = 1; batch <= kMaxBatch; batch *= 2) {
      workspace_.resize(std::max(workspace_.size(), moe_.prepare(layer(batch)).workspace_bytes));
    }
  }

  // Returns the first request's hidden state.
  std::vector<float> step(std::vector<int32_t> tokens) {
    const int64_t batch = std::ssize(tokens);
    route(tokens);
    const TensorView hidden = view(hidden_, {batch, kHidden});
    gather_.launch(
        std::array{view(tokens, {batch}), view(embeddings_, {kVocabulary, kHidden}), hidden});
    moe_.launch(layer(batch), nullptr, isobit::Workspace{workspace_.data(), workspace_.size()});
    residual_.launch(std::array{view(update_, {batch, kHidden}), hidden});
    return {hidden_.begin(), hidden_.begin() + kHidden};
  }

 private:
  std::vector<float> random_weights(int64_t count) {
    std::vector<float> weights(count);
    std::normal_distribution<float> normal(0, 0.1F);
    for (float& weight : weights) weight = normal(random_);
    return weights;
  }

  // A stand-in for a router: a token's experts follow from its id.
  void route(const std::vector<int32_t>& tokens) {
    for (size_t i = 0; i < tokens.size() * kSlots; ++i) {
      experts_[i] = static_cast<int32_t>((tokens[i / kSlots] + 3 * (i % kSlots)) % kExperts);
    }
  }

  std::array<TensorView, 6> layer(int64_t batch) {
    return {view(hidden_, {batch, kHidden}),
            view(w13_, {kExperts, 2 * kIntermediate, kHidden}),
            view(w2_, {kExperts, kHidden, kIntermediate}),
            view(shares_, {batch, kSlots}),
            view(experts_, {batch, kSlots}),
            view(update_, {batch, kHidden})};
  }

  Kernel gather_ = Kernel::load("gather");
  Kernel moe_ = Kernel::load("moe");
  Kernel residual_ = Kernel::from_source(kResidual);

  std::mt19937 random_;
  std::vector<float> embeddings_ = random_weights(kVocabulary * kHidden);
  std::vector<float> w13_ = random_weights(kExperts * 2 * kIntermediate * kHidden);
  std::vector<float> w2_ = random_weights(kExperts * kHidden * kIntermediate);

  std::vector<float> hidden_ = std::vector<float>(kMaxBatch * kHidden);
  std::vector<float> update_ = std::vector<float>(kMaxBatch * kHidden);
  std::vector<float> shares_ = std::vector<float>(kMaxBatch * kSlots, 1.0F / kSlots);
  std::vector<int32_t> experts_ = std::vector<int32_t>(kMaxBatch * kSlots);
  std::vector<std::byte> workspace_;
};

}  // namespace

int main() try {
  Model model;
  const std::vector<float> alone = model.step({42});
  std::mt19937 random;
  for (int step = 0; step < 100; ++step) {
    std::vector<int32_t> tokens(1 + random() % kMaxBatch, 42);
    std::generate(tokens.begin() + 1, tokens.end(), [&] { return random() % kVocabulary; });
    if (model.step(tokens) != alone) {
      std::cerr << "token 42 changed in a batch of " << tokens.size() << "\n";
      return 1;
    }
  }
  std::cout << "Token 42 had the same bits in 100 batches.\n\n" << isobit::prometheus_stats();
} catch (const isobit::Error& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
