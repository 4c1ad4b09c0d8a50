// Threads that take work from a queue. They plan and launch stretches while the calling thread imports the next.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace headrace::onnx {

class WorkQueue {
 public:
  // With a count of 0 there are no threads.
  explicit WorkQueue(int count);
  ~WorkQueue();
  WorkQueue(const WorkQueue&) = delete;
  WorkQueue& operator=(const WorkQueue&) = delete;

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
