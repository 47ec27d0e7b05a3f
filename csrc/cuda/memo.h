// Remembers answers for the whole process: nn.DataParallel starts new threads on every step.
#pragma once

#include <map>
#include <mutex>

namespace torchnorm::cuda {

template <class Key, class Value>
class Memo {
 public:
  // What compute() returned for this key. Threads that meet on a new key may each call it.
  template <class Compute>
  Value get(const Key& key, Compute&& compute) {
    std::unique_lock lock(mutex_);
    if (const auto known = values_.find(key); known != values_.end()) return known->second;
    lock.unlock();
    const Value value = compute();
    lock.lock();
    if (values_.size() == kCapacity) values_.clear();
    values_.emplace(key, value);
    return value;
  }

 private:
  // Inputs of ever new sizes must not fill the memory.
  static constexpr size_t kCapacity = 4096;

  std::mutex mutex_;
  std::map<Key, Value> values_;
};

}  // namespace torchnorm::cuda
