// Times work on the device. runtime.cu has the device's side of it, and so has the tests' emulator.
#pragma once

#include <memory>
#include <vector>

#include "cuda/launch.h"

namespace torchnorm::cuda {

// A moment in a stream's work.
using Mark = std::shared_ptr<void>;

Mark mark(const Context& context);
// Waits until the device has passed both.
double microseconds_between(const Mark& first, const Mark& second);
// Keeps the stream busy for about that long.
void stall(const Context& context, int microseconds);
void clear_memory(void* memory, int64_t bytes, const Context& context);
// While a graph is being captured nothing runs, and waiting is an error.
bool is_capturing(const Context& context);

class Stopwatch {
 public:
  // The device is held back while the host queues the laps. A short kernel would otherwise be
  // timed together with the wait for its launch.
  Stopwatch(const Context& context, int laps) : context_(context) {
    constexpr int kMicrosecondsToQueueALap = 40;
    stall(context, laps * kMicrosecondsToQueueALap);
  }

  void start() { started_ = mark(context_); }
  void stop() { laps_.emplace_back(started_, mark(context_)); }

  // In microseconds. Waits for the device.
  std::vector<double> laps() const {
    std::vector<double> times;
    for (const auto& [first, second] : laps_) times.push_back(microseconds_between(first, second));
    return times;
  }

 private:
  const Context& context_;
  Mark started_;
  std::vector<std::pair<Mark, Mark>> laps_;
};

}  // namespace torchnorm::cuda
