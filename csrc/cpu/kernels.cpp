// Which epilogues get loops of their own, and the definitions behind kernels.h.
#include "cpu/short_sets.h"
#include "cpu/worker.h"

namespace torchnorm::cpu {

// A loop for one activation keeps its constants in registers, and is 1.3 to 1.5 times as fast as a
// general one. Each takes about a second to compile, so what is seldom trained in gets few.
template <class T, class Pass>
constexpr bool is_compiled(Epilogue epilogue) {
  using enum Epilogue;
  if (epilogue == kNone || epilogue == kEvery) return true;
  if (epilogue == (Pass::kBackward ? kNormAdd : kTwoGradients)) return false;
  const bool usual = epilogue == kRelu || epilogue == kAddRelu || epilogue == only(Curve::kSilu);
  if (kLastResort) return usual && std::is_same_v<T, float>;
  return std::is_same_v<T, Float16> ? usual : !std::is_same_v<T, double>;
}

// Calls f(tag) for the first compiled one of `wanted`, `general` and kEvery.
template <class T, class Pass, Epilogue E = Epilogue::kNone, class F>
auto with_epilogue(Epilogue wanted, Epilogue general, F&& f) {
  if constexpr (E == Epilogue::kEvery) {
    if constexpr (is_compiled<T, Pass>(Epilogue::kAny)) {
      if (general == Epilogue::kAny) return f(EpilogueTag<Epilogue::kAny>{});
    }
    return f(EpilogueTag<E>{});
  } else {
    if constexpr (is_compiled<T, Pass>(E)) {
      if (wanted == E) return f(EpilogueTag<E>{});
    }
    return with_epilogue<T, Pass, Epilogue{static_cast<int>(E) + 1}>(wanted, general, f);
  }
}

template <class T, class Pass>
std::unique_ptr<Worker<Pass>> Kernels<T, Pass>::make_worker(const Pass& pass, const Plan& plan) {
  return with_epilogue<T, Pass>(
      narrowest_epilogue(pass), general_epilogue(pass),
      [&](auto epilogue) -> std::unique_ptr<Worker<Pass>> {
        return std::make_unique<TypedWorker<T, decltype(epilogue)::value, Pass>>(pass, plan);
      });
}

template <class T, class Pass>
void Kernels<T, Pass>::run_short_sets(const Pass& pass, const Plan& plan, const Host& host,
                                      ParameterSums& parameters) {
  const auto run = [&](const auto& walker) {
    const int64_t sets = pass.shape.sets();
    host.parallel(plan.threads, [&](int64_t thread) {
      walker.run(sets * thread / plan.threads, sets * (thread + 1) / plan.threads,
                 parameters.slots(thread, 0, 0, 0));
    });
  };
  if (!has_epilogue(pass)) return run(ShortSets<T, Epilogue::kNone, Pass>(pass));
  if constexpr (is_compiled<T, Pass>(Epilogue::kAny)) {
    if (general_epilogue(pass) == Epilogue::kAny)
      return run(ShortSets<T, Epilogue::kAny, Pass>(pass));
  }
  run(ShortSets<T, Epilogue::kEvery, Pass>(pass));
}

template struct Kernels<float, Forward>;
template struct Kernels<float, Backward>;
template struct Kernels<double, Forward>;
template struct Kernels<double, Backward>;
template struct Kernels<Float16, Forward>;
template struct Kernels<Float16, Backward>;
template struct Kernels<BFloat16, Forward>;
template struct Kernels<BFloat16, Backward>;

}  // namespace torchnorm::cpu
