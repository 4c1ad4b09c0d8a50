// Threads that plan stretches while the calling one imports the next and the device runs the last.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace headrace::onnx {

class Planners {
 public:
  // With a count of 0 there are no threads.
  explicit Planners(int count);
  ~Planners();
  Planners(const Planners&) = delete;
  Planners& operator=(const Planners&) = delete;

  bool has_threads() const { return !threads_.empty(); }
  // Work starts in this order, and must not throw. All of it is done before the destructor returns.
  void add(std::function<void()> work);

 private:
  void serve();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> waiting_;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace headrace::onnx
