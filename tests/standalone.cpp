// Holds a CPU backend to float64 without torch, for processors that are only cross-compiled for.
#include <cstdio>
#include <memory>
#include <random>
#include <vector>

#include "common/backend.h"

using namespace torchnorm;

namespace {

constexpr double kEps = 1e-5, kAlpha = 0.75;
constexpr int kSpareGateBytes = 8;  // so that the backend can use whole words

struct Case {
  const char* name;
  Curve curve = Curve::kIdentity;
  bool residual = false, gates = false, masked = false, two_gradients = false;
  bool by_sample = false;                      // only with samples
  bool residual_norm = false, frozen = false;  // only without
};

using enum Curve;
constexpr Case kCases[] = {
    {.name = "plain"},
    {.name = "add relu", .curve = kRelu, .residual = true, .gates = true},
    {.name = "silu", .curve = kSilu},
    {.name = "add mish", .curve = kMish, .residual = true},
    {.name = "masked elu", .curve = kElu, .masked = true},
    {.name = "prelu", .curve = kPrelu},
    {.name = "masked add prelu", .curve = kPrelu, .residual = true, .masked = true},
    {.name = "two gradients", .residual = true, .two_gradients = true},
    {.name = "two gated", .curve = kRelu, .residual = true, .gates = true, .two_gradients = true},
    {.name = "two smooth", .curve = kSilu, .residual = true, .two_gradients = true},
    {.name = "by sample", .curve = kSilu, .by_sample = true},
    {.name = "two norms", .curve = kRelu, .residual = true, .gates = true, .residual_norm = true},
    {.name = "frozen", .curve = kRelu, .gates = true, .frozen = true},
};

struct Curved {
  double value, derivative;
};

Curved curve_at(Curve curve, double z, double slope) {
  const double s = 1 / (1 + std::exp(-z)), t = std::tanh(std::log1p(std::exp(z)));
  if (curve == kSilu) return {z * s, s + z * s * (1 - s)};
  if (curve == kMish) return {z * t, t + z * s * (1 - t * t)};
  if (curve == kIdentity || z > 0) return {z, 1};
  if (curve == kElu) return {kAlpha * std::expm1(z), kAlpha * std::exp(z)};
  return curve == kPrelu ? Curved{z * slope, slope} : Curved{0, 0};
}

// One case on one shape: the tensors, the backend's passes over them, and the textbook's.
template <class T>
class Trial {
 public:
  Trial(DType dtype, const Shape& shape, const Case& test) : shape_(shape), case_(test) {
    for (int64_t i = 0; i < shape.samples * shape.positions(); ++i) mask_[i] = random_() % 4 > 0;
    call_.shape = shape;
    call_.dtype = dtype;
    call_.input = x_.data();
    call_.residual = test.residual ? residual_.data() : nullptr;
    call_.mask = test.masked ? mask_.get() : nullptr;
    call_.gates = test.gates ? gates_.data() : nullptr;
    call_.weight = vector(weight_, test.by_sample);
    call_.bias = vector(bias_, test.by_sample);
    if (test.curve == kPrelu) call_.slopes = vector(slopes_);
    call_.activation = {test.curve, kAlpha};
    call_.eps = kEps;
    host_.threads = 3;
    host_.parallel = [](int64_t count, const auto& task) {
      for (int64_t i = count; i-- > 0;) task(i);
    };
  }

  // How many results are out of bounds.
  int errors(double rounding) {
    forward();
    backward();
    std::vector<double> bias(parameters_), weight(parameters_), slopes(parameters_);
    int wrong = 0;
    for (int64_t set = 0; set < shape_.sets(); ++set) {
      const auto mean_of = [&](auto f) {
        double sum = 0, count = 0;
        for_each_element(set, [&](const Place& at) { sum += f(at), ++count; });
        return sum / count;
      };
      const auto x = [&](const Place& at) { return widen(x_[at.element]); };
      const double mean = case_.frozen ? kKnown.mean : mean_of(x);
      const double variance =
          case_.frozen ? kKnown.variance
                       : mean_of([&](const Place& at) { return std::pow(x(at) - mean, 2); });
      const double unit = 1 / std::sqrt(variance + kEps);
      const auto u = [&](const Place& at) { return (x(at) - mean) * unit; };
      const auto z = [&](const Place& at) {
        return u(at) * weight_[at.parameter] + bias_[at.parameter] + added(at);
      };
      const auto y = [&](const Place& at) {
        return curve_at(case_.curve, z(at), slopes_[at.channel]);
      };
      const auto g = [&](const Place& at) { return outer_gradient(at) * y(at).derivative; };
      const auto gw = [&](const Place& at) { return g(at) * weight_[at.parameter]; };
      const double level = mean_of(gw);
      const double tilt = mean_of([&](const Place& at) { return gw(at) * u(at); });

      for_each_element(set, [&](const Place& at) {
        const auto off = [&](const std::vector<T>& actual, double expected) {
          const double bound = (1e-5 + rounding) * (1 + std::abs(expected));
          return !within(widen(actual[at.element]) - expected, bound);
        };
        wrong += off(y_, y(at).value) + (case_.residual && off(grad_residual_, g(at)));
        wrong += off(grad_input_, unit * (gw(at) - (case_.frozen ? 0 : level + u(at) * tilt)));
        bias[at.parameter] += g(at);
        if (!case_.frozen) weight[at.parameter] += g(at) * u(at);
        if (case_.curve == kPrelu && z(at) < 0) slopes[at.channel] += outer_gradient(at) * z(at);
      });
    }
    const double bound = 1e-5 * std::sqrt(shape_.samples * shape_.positions());
    for (int64_t i = 0; i < parameters_; ++i) {
      wrong +=
          !within(grad_bias_[i] - bias[i], bound) + !within(grad_weight_[i] - weight[i], bound);
      wrong += !within(grad_slopes_[i] - slopes[i], bound);
    }
    return wrong + (memcmp(y_.data(), rebuilt_.data(), elements_ * sizeof(T)) != 0);
  }

 private:
  // The statistics of a frozen layer, and of the residual's norm.
  static constexpr Moments kKnown{1, 19.5, 2};

  struct Place {
    int64_t element, channel, parameter;
  };

  template <class F>
  void for_each_element(int64_t set, F&& f) const {
    for (int64_t index = set * shape_.group; index < (set + 1) * shape_.group; ++index) {
      const int64_t sample = index / shape_.channels, channel = index % shape_.channels;
      for (int64_t p = 0; p < shape_.positions(); ++p) {
        if (case_.masked && !mask_[sample * shape_.positions() + p]) continue;
        f(Place{shape_.offset(sample, p / shape_.inner, channel) + p % shape_.inner, channel,
                case_.by_sample ? index : channel});
      }
    }
  }

  double added(const Place& at) const {
    const double value = case_.residual ? widen(residual_[at.element]) : 0;
    if (!case_.residual_norm) return value;
    return (value - kKnown.mean) / std::sqrt(kKnown.variance + kEps) * slopes_[at.channel];
  }

  double outer_gradient(const Place& at) const {
    const Wide<T> other = case_.two_gradients ? widen(other_grad_[at.element]) : 0;
    return widen(narrow<T>(widen(grad_[at.element]) + other));
  }

  void forward() {
    Forward pass;
    static_cast<Call&>(pass) = call_;
    pass.output = y_.data();
    pass.totals = statistics_.data();
    Moments known = kKnown;
    if (case_.frozen) {
      pass.batch_statistics = false;
      pass.running = {{&known.mean, 0, DType::kFloat64}, {&known.variance, 0, DType::kFloat64}};
    }
    const std::vector<Moments> of_residual(shape_.channels, kKnown);
    if (case_.residual_norm) pass.residual_norm = {{vector(slopes_), {}, kEps}, of_residual.data()};
    torchnorm_backend()->forward(pass, host_);

    pass.output = rebuilt_.data();
    pass.running = {};
    pass.totals_given = true;
    torchnorm_backend()->forward(pass, host_);
  }

  void backward() {
    Backward pass;
    static_cast<Call&>(pass) = call_;
    if (case_.gates) pass.residual = nullptr;
    if (case_.frozen) pass.input = nullptr;
    pass.batch_statistics = !case_.frozen;
    pass.statistics = statistics_.data();
    pass.grad_output = grad_.data();
    pass.other_grad_output = case_.two_gradients ? other_grad_.data() : nullptr;
    pass.grad_input = grad_input_.data();
    pass.grad_residual = case_.residual ? grad_residual_.data() : nullptr;
    pass.grad_bias = vector(grad_bias_, case_.by_sample);
    if (!case_.frozen) pass.grad_weight = vector(grad_weight_, case_.by_sample);
    if (case_.curve == kPrelu) pass.grad_slopes = vector(grad_slopes_);
    torchnorm_backend()->backward(pass, host_);
  }

  PerChannel vector(std::vector<float>& values, bool by_sample = false) const {
    return {values.data(), 1, DType::kFloat32, by_sample ? shape_.channels : 0};
  }

  template <class S>
  std::vector<S> draw(int64_t count, float mean) {
    std::normal_distribution<float> normal(mean);
    std::vector<S> values(count);
    for (S& value : values) value = narrow<S>(normal(random_));
    return values;
  }

  const Shape shape_;
  const Case case_;
  const int64_t elements_ = shape_.elements(), parameters_ = shape_.samples * shape_.channels;
  std::mt19937 random_{1};
  std::vector<T> x_ = draw<T>(elements_, 20);
  std::vector<T> residual_ = draw<T>(elements_, case_.residual_norm ? 20 : 0);
  std::vector<T> grad_ = draw<T>(elements_, 0), other_grad_ = draw<T>(elements_, 0);
  std::vector<T> y_ = std::vector<T>(elements_), rebuilt_ = y_, grad_input_ = y_,
                 grad_residual_ = y_;
  std::vector<float> weight_ = draw<float>(parameters_, 1), bias_ = draw<float>(parameters_, 0);
  std::vector<float> slopes_ = draw<float>(parameters_, 0);
  std::vector<float> grad_weight_ = std::vector<float>(parameters_);
  std::vector<float> grad_bias_ = grad_weight_, grad_slopes_ = grad_weight_;
  std::unique_ptr<bool[]> mask_{new bool[shape_.samples * shape_.positions()]};
  std::vector<Moments> statistics_ = std::vector<Moments>(shape_.sets());
  std::vector<uint8_t> gates_ = std::vector<uint8_t>(elements_ / 8 + kSpareGateBytes);
  Call call_;
  Host host_;
};

}  // namespace

int main() {
  // Runs, cut runs, columns and short runs; then groups as runs, as columns and as short sets.
  constexpr Shape kShapes[] = {{1, 9, 21, 49, 1}, {1, 2, 2, 9001, 1}, {1, 900, 37, 1, 1},
                               {1, 40, 5, 3, 1},  {3, 1, 6, 131, 2},  {2, 700, 21, 1, 7},
                               {70, 1, 34, 3, 17}};
  int passed = 0, failed = 0;
  for (const Shape& shape : kShapes) {
    for (const Case& test : kCases) {
      if (shape.samples > 1 ? test.residual_norm || test.frozen : test.by_sample) continue;
      for (const int wrong : {Trial<float>(DType::kFloat32, shape, test).errors(0),
                              Trial<double>(DType::kFloat64, shape, test).errors(0),
                              Trial<Float16>(DType::kFloat16, shape, test).errors(0x1p-11),
                              Trial<BFloat16>(DType::kBFloat16, shape, test).errors(0x1p-8)}) {
        if (wrong) std::printf("%s, shape %td: %d wrong\n", test.name, &shape - kShapes, wrong);
        ++(wrong ? failed : passed);
      }
    }
  }
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed > 0;
}
